"""What is particular to pods about stopping, gangs and logs. The contract suite has the rest."""

import json
import os

import pytest

from skyops import Mark, NodeGroup, Owner, Progress, Resources
from skyops.appliers.kubernetes import jobs, manifests, marks, pod_logs
from skyops.appliers.kubernetes.api import Api
from skyops.appliers.kubernetes.gang import Gang
from skyops.appliers.kubernetes.nodes import Shape
from tests.rigs.project import eventually

AT = b"[skyops] 2026-01-02T03:04:05Z "


@pytest.mark.parametrize(
    ("field", "pods_own", "pod_gets", "script_gets"),
    [(None, None, 50, None), (None, 120, 120, "120"), (300, 120, 320, None), (0, 120, 120, None)],
)
def test_a_pod_outlasts_the_grace_period_of_its_scripts(field, pods_own, pod_gets, script_gets):
    pod_config = {"spec": {"terminationGracePeriodSeconds": pods_own} if pods_own else {}}
    group = NodeGroup(None, 1, Resources(), config={"kubernetes": {"pod_config": pod_config}}, grace_period=field)
    spec = manifests.pod_template("a", {}, group, Shape(1, 1), "", {}, {})["spec"]
    env = {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}
    assert (spec["terminationGracePeriodSeconds"], env.get("SKYOPS_GRACE_PERIOD")) == (pod_gets, script_gets)


@pytest.mark.parametrize(
    ("log", "setup", "run", "has_result"),
    [
        (b"", b"", b"", False),
        (b"@pod started\n@setup started\none@run started\n\r5%\x1b_skyops\x1b\\\n\r9%", b"one", b"\r5%\r9%", False),
        (b"@rank 0 of 1 started\n@run started\nboom\n@exited 1\n", b"", b"boom\n", True),
        (b"ne 9\n@exited 0\n", b"", pod_logs.ROTATED + b"ne 9\n", True),
        (b"ne 9\n@run started\nran\n", pod_logs.ROTATED + b"ne 9\n", b"ran\n", False),
    ],
)
def test_a_pods_log_is_split_into_streams(log, setup, run, has_result):
    split = pod_logs.split(log.replace(b"@", AT))
    assert (split.streams["setup"], split.streams["run"], split.has_result) == (setup, run, has_result)


@pytest.mark.slow
def test_a_handler_gets_the_pods_own_grace_period_which_may_be_over_the_default(project, kube):
    run = "trap 'sleep 33; echo saved; exit' TERM; echo training; sleep 600 & wait"
    config = {"kubernetes": {"pod_config": {"spec": {"terminationGracePeriodSeconds": 120}}}}
    project.write("jobs/a.yaml", json.dumps({"run": run, "config": config}))
    project.apply()
    eventually(lambda: "training" in project.run("logs", "a").out)
    project.run("cancel", "a")
    assert (project.run("logs", "a").out, kube.everything()) == ("training\nsaved\n", [])


@pytest.mark.slow
def test_ranks_reach_each_other_by_hostname_also_in_pods_with_a_terminal(project, kube):
    run = "ping -c 1 ${HOSTNAME%-*}-$((1 - SKYPILOT_NODE_RANK)) 2>&1 | grep -o '(10.244' | head -n 1; echo $ADDED"
    config = {"kubernetes": {"pod_config": {"spec": {"containers": [{"tty": True}]}}}}
    spec = {"num_nodes": 2, "setup": "echo export ADDED=yes >~/.bashrc", "run": run, "config": config}
    project.write("jobs/a.yaml", json.dumps(spec))
    project.apply("--wait")
    assert project.run("logs", "a", "--rank", "1").out.split() == ["[rank", "1]", "(10.244", "[rank", "1]", "yes"]


@pytest.mark.slow
def test_the_log_that_a_failed_rollout_points_to_has_the_output_and_replicas_have_ids(project, kube):
    service = "service: {replicas: 1}\nresources: {ports: 8080}\nrun: "
    project.write(
        "services/web.yaml", service + "echo id $SKYPILOT_SERVE_REPLICA_ID | tee index.html; httpd -f -p 8080"
    )
    project.apply()
    assert int(project.run("logs", "web").out.split()[-1]) > 1
    assert "not found" not in project.run("logs", "web", "--provision").out
    for attempt in (2, 3):
        project.write("services/web.yaml", f"{service}echo boom {attempt}; exit 1")
        assert f"--attempt {attempt}" in project.apply(code=1).err
        assert project.run("logs", "web", "--attempt", attempt).out == f"[rank 0] boom {attempt}\n"


@pytest.mark.slow
def test_work_of_the_release_is_read_finished_stopped_and_deleted(project, release, kube):
    for name in ("edited", "gone"):
        project.write(f"src/{name}", "git")
    project.write("clusters/dev.yaml", "workdir: src\nsetup: echo up")
    project.write("jobs/guest.yaml", "cluster: dev\nrun: echo mine | tee edited; until [ -e go ]; do sleep 1; done")
    project.write("jobs/gang.yaml", "num_nodes: 2\nrun: trap 'echo saved; exit' TERM; echo up; sleep 600 & wait")
    release.run(project, "apply", "--yes")
    eventually(lambda: "mine" in release.run(project, "logs", "guest").out)
    eventually(lambda: project.run("logs", "gang").out.count("up") == 2)
    assert (project.actions(), project.run("drift").out) == ({}, "No drift.\n")

    project.run("cancel", "gang")
    assert project.run("logs", "gang").out.count("saved") == 2
    assert project.process("exec", "dev", "--", ": >go").code == 0
    project.reaches("guest", "SUCCEEDED", reconcile=True)
    project.remove("src/gone")
    project.write("src/added", "git")
    project.apply()
    assert project.process("exec", "dev", "--", "grep . *").out == "added:git\nedited:mine\n"
    project.run("destroy", "--yes")
    assert kube.everything() == []


@pytest.mark.slow
def test_a_follower_goes_on_when_the_kubelet_starts_a_new_log(project, kube):
    fill = "yes $(printf %0999d 0) | head -n 12000"  # more than the kubelet's 10 MiB
    project.write(
        "jobs/a.yaml", f"run: echo first; until [ -e go ]; do sleep 1; done; {fill}; while sleep 1; do date; done"
    )
    project.apply()
    with (shown := project.scratch / "shown").open("w") as file:
        project.spawn("logs", "-f", "a", stdout=file)
    eventually(lambda: "first" in shown.read_text())
    assert project.process("exec", "a", "--", ": >go").code == 0
    eventually(lambda: "UTC" in shown.read_text().partition("the kubelet has dropped the start of this log")[2])


@pytest.mark.slow
def test_a_short_secret_does_not_disturb_the_lines_that_divide_a_pods_log(project, kube, monkeypatch):
    monkeypatch.setenv("SKYOPS_SECRET_WORD", "run")
    project.write("jobs/a.yaml", "secrets: {WORD: }\nsetup: echo one; sleep 600 &\nrun: echo two $WORD")
    project.apply("--wait")
    lines = project.run("logs", "a", "--json").json["lines"]
    assert [(line["stream"], line["text"]) for line in lines] == [("setup", "one"), ("run", "two ***")]


@pytest.mark.slow
def test_a_pod_of_the_release_that_waits_for_its_files_runs_todays(project, release, kube):
    kube.kubectl("create", "quota", "none", "--hard=pods=0")
    project.write("src/big", os.urandom(16_000_000))
    project.write("jobs/a.yaml", "workdir: src\nrun: wc -c <big")
    release.run(project, "apply", "--yes")
    kube.kubectl("delete", "quota", "none")
    assert project.reaches("a", "SUCCEEDED", reconcile=True)["attempt"] == 1
    assert project.run("logs", "a").out == "16000000\n"


def test_a_pod_that_is_gone_before_its_job_says_why_was_interrupted():
    """The Job is listed before the pods, so its status can be older than the deletion of one."""
    meta = marks.metadata(Mark(Owner("p", "e"), "lineage", "uid", "job/a", "spec", attempt=1), "run", "job")
    spec = {"containers": [{"name": "main"}], "volumes": []}
    job = {
        "metadata": marks.noted(meta, {"whole": True}) | {"name": "a"},
        "spec": {"completions": 2, "template": {"spec": spec}},
        "status": {"failedIndexes": "0"},
    }
    ended = {"name": "main", "state": {"terminated": {"message": "aborted - 100"}}}
    head = {
        "metadata": {"name": "a-0", "creationTimestamp": "2026-01-01T00:00:00Z", "ownerReferences": [{}]},
        "spec": spec,
        "status": {"phase": "Failed", "containerStatuses": [ended]},
    }
    gang = Gang(Api("context", "namespace", None))
    gang.objects |= {"jobs": [job], "pods": [head]}
    assert [rank.progress for rank in jobs.observed(gang).ranks] == [Progress.ABORTED, Progress.INTERRUPTED]
