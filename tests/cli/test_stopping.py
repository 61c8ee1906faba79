"""Stop means stop: signal, grace period, kill, then logs, then delete."""

import os
import signal
import subprocess

import pytest

from tests.rigs.project import eventually, processes_under

NOISY = "run: echo up >> @/up; while :; do echo step $((++step)); done"
SAVES = """
run: |
  trap 'echo term >> @/terms; until [ -e @/go ]; do sleep 0.05; done; echo saved; echo saved >> @/up; exit 0' TERM
  echo up >> @/up
  while :; do sleep 0.05; done
"""
BIG_LOG = "run: head -c 4000000 /dev/urandom; echo up >> @/up; sleep 600"


def start(project, text, *, name="a", count=1):
    project.write(f"jobs/{name}.yaml", text)
    project.apply()
    eventually(lambda: project.lines("up").count("up") == count)


def warnings(project):
    return [event["message"] for event in project.run("events", "--json").json["events"] if event["type"] == "warning"]


def cancel(project):
    project.run("cancel", "a")


def destroy(project):
    project.run("destroy", "-y")


def remove(project):
    project.remove("jobs/a.yaml")
    project.apply("--allow-empty")


def edit(project):
    project.write("jobs/a.yaml", "run: echo new >> @/up")
    project.apply("--wait")


@pytest.fixture
def small_disk(project, stack):
    """The folder of local state, on a disk of 1 MB."""
    (folder := project.folder / ".skyops").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "full", folder]).returncode:
        pytest.skip("a small disk needs root")
    stack.callback(subprocess.run, ["umount", "--lazy", folder])
    return folder


@pytest.mark.parametrize("end", [cancel, destroy, remove, edit])
def test_a_job_that_prints_without_pause_ends(project, end):
    start(project, NOISY)
    end(project)
    assert project.objects() == []
    eventually(lambda: not processes_under(project.scratch))


@pytest.mark.parametrize("plugin", [False, True])
def test_a_handler_is_waited_for_without_the_lock_and_its_output_is_kept(project, plugin):
    if plugin:  # it has no `stop_run`
        project.use_zones()
    start(project, "num_nodes: 2" + SAVES, count=2)
    cancelling = project.spawn("cancel", "a")
    eventually(lambda: "stopping" in project.status("a")["detail"] and len(project.lines("terms")) == 2)
    assert (project.status("a")["status"], cancelling.poll()) == ("CANCELLING", None)
    project.touch("go")
    assert cancelling.wait() == 0
    assert (project.status("a")["status"], project.lines("terms")) == ("CANCELLED", ["term", "term"])
    assert project.run("logs", "a").out.count("saved") == 2


def test_an_edited_job_starts_only_after_the_old_one_has_saved(project):
    start(project, SAVES.replace("until [ -e @/go ]; do sleep 0.05; done", "sleep 1"))
    edit(project)
    assert project.lines("up") == ["up", "saved", "new"]


def test_a_grace_period_costs_no_writes_holds_up_no_other_job_and_outlives_skyops(project):
    project.write("jobs/b.yaml", "run: echo up >> @/up; sleep 600")
    start(project, "grace_period: 1h" + SAVES, count=2)
    cancelling = project.spawn("cancel", "a")
    eventually(
        lambda: "stopping" in project.status("a")["detail"] and b'"lease"' not in project.state_file.read_bytes()
    )
    written = project.state_file.stat().st_mtime_ns
    with pytest.raises(subprocess.TimeoutExpired):
        cancelling.wait(1)
    assert project.state_file.stat().st_mtime_ns == written
    cancelling.kill()
    project.run("cancel", "b")
    assert [project.status(name)["status"] for name in "ab"] == ["CANCELLING", "CANCELLED"]
    project.touch("go")
    project.run("reconcile")
    assert (project.status("a")["status"], project.lines("terms"), project.objects()) == ("CANCELLED", ["term"], [])
    assert "saved" in project.run("logs", "a").out


def test_the_runs_on_a_cluster_save_before_its_nodes_go_off(project):
    project.touch("go")
    project.write("clusters/dev.yaml", SAVES)
    start(project, "cluster: dev" + SAVES, count=2)
    project.run("stop", "dev")
    assert [project.status(name)["status"] for name in ("dev", "a")] == ["STOPPED", "RECOVERING"]
    assert "saved" in project.run("logs", "a", "--attempt", "1").out
    assert "saved" in project.run("logs", "dev").out


@pytest.mark.slow
def test_a_cluster_waits_for_the_capacity_that_a_stopping_job_frees(project):
    project.configure("infra: {local: {cpus: 1}}")
    start(project, "resources: {cpus: 1}" + SAVES.replace("until [ -e @/go ]; do sleep 0.05; done", "sleep 7"))
    project.remove("jobs/a.yaml")
    project.write("clusters/dev.yaml", "resources: {cpus: 1}\nsetup: echo new >> @/up")
    project.apply()
    assert project.lines("up") == ["up", "saved", "new"]


def test_a_job_that_cannot_be_signalled_is_deleted_with_a_warning(project):
    project.use_zones({"verb": "shell", "do": "fatal"})
    start(project, NOISY.replace("done", "sleep 0.1; done"))
    assert "Warning: job/a could not be signalled" in project.run("cancel", "a").err
    assert (project.status("a")["status"], project.objects()) == ("CANCELLED", [])


def test_a_log_that_the_git_remote_refuses_keeps_no_job_alive(project):
    project.configure("state: git")
    project.publish()
    project.git("-C", str(project.scratch / "origin.git"), "config", "receive.maxInputSize", "1000000")
    start(project, BIG_LOG)
    assert "Warning: The log of job/a" in project.run("cancel", "a").err
    assert (project.status("a")["status"], project.objects()) == ("CANCELLED", [])
    assert "log" in warnings(project)[0]


def test_a_log_that_is_larger_than_the_disk_of_state_keeps_no_job_alive(project, small_disk):
    start(project, BIG_LOG)
    assert "Warning: The log of job/a" in project.run("cancel", "a").err
    assert (project.status("a")["status"], project.objects()) == ("CANCELLED", [])
    assert "disk" in warnings(project)[0]


def test_cancel_ends_a_job_for_good_though_the_disk_of_state_is_full(project, small_disk):
    project.touch("go")
    start(project, "num_nodes: 2" + SAVES, count=2)
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    assert "told to stop all the same" in project.run("cancel", "a", code=1).err
    project.reaches("a", "CANCELLING")
    (small_disk / "filler").unlink()
    project.run("reconcile")
    assert (project.status("a")["status"], project.objects()) == ("CANCELLED", [])
    assert project.lines("up") == ["up", "up", "saved", "saved"]


def test_cancel_ends_a_job_for_good_though_the_git_remote_refuses_every_push(project):
    project.configure("state: git")
    project.publish()
    start(project, "run: echo up >> @/up; sleep 600")
    (hook := project.write("../origin.git/hooks/pre-receive", "#!/bin/sh\nexit 1")).chmod(0o755)
    assert "told to stop all the same" in project.run("cancel", "a", code=1).err
    project.reaches("a", "CANCELLING")
    hook.unlink()
    project.run("reconcile")
    assert (project.status("a")["status"], project.lines("up")) == ("CANCELLED", ["up"])


def test_the_log_of_a_job_that_ended_by_itself_outlasts_an_outage(project):
    project.use_zones({"verb": "log", "do": "transient", "times": 6})  # more than the retries of one read
    project.write("jobs/a.yaml", "run: echo result")
    project.apply("--wait")
    assert (project.run("logs", "a").out, project.objects(), warnings(project)) == ("result\n", [], [])


def test_a_log_that_can_never_be_read_is_given_up_with_a_warning(project):
    project.use_zones({"verb": "log", "do": "fatal"})
    project.write("jobs/a.yaml", "run: echo result")
    assert "Warning: The log of job/a" in project.apply("--wait").err
    assert (project.status("a")["status"], project.objects()) == ("SUCCEEDED", [])


@pytest.mark.parametrize(("interrupted", "failing"), [(1, 0), (0, 1), (1, 2)])
def test_a_rank_that_fails_while_its_interrupted_peer_saves_does_not_fail_the_job(project, interrupted, failing):
    breaks = f'while :; do [ "$SKYPILOT_NODE_RANK" = {failing} ] && [ -e @/terms ] && exit 1; sleep 0.05; done'
    start(project, "num_nodes: 3" + SAVES.replace("while :; do sleep 0.05; done", breaks), count=3)
    os.kill(project.status("a")["nodes"][interrupted]["pid"], signal.SIGTERM)
    row = eventually(lambda: (row := project.status("a"))["status"] != "RUNNING" and row)
    assert (row["status"], row["recoveries"], row["restarts"]) == ("RECOVERING", 1, 0)
