"""Jobs, on pods that really run."""

import json
import os
import shutil

import pytest

from tests.rigs import hostile
from tests.rigs.kube import IMAGE
from tests.rigs.project import ROOT, eventually

pytestmark = pytest.mark.slow


def says(project, address, text):
    return eventually(lambda: text in project.run("logs", address).out)


def test_the_example_talks_across_pods_survives_an_eviction_and_stays_finished(project, kube):
    shutil.copytree(ROOT / "examples/kubernetes", project.folder, dirs_exist_ok=True)
    project.edit("skyops.yaml", "bash:5", IMAGE)
    project.apply()
    says(project, "count", "attempt 1 starts at step 0")
    head, worker = kube.running()
    eventually(lambda: kube.kubectl("exec", head, "--", "bash", "-c", "ls ~/checkpoints/").strip())
    kube.evict(worker)
    eventually(lambda: project.run("reconcile") and len(running := kube.running()) == 2 and head not in running)
    assert project.reaches("job/count", "SUCCEEDED")["restarts"] == 0
    assert project.actions() == {}
    project.run("reconcile")
    kube.kubectl("delete", "job", "--all")
    assert (project.actions(), project.status("job/count")["attempt"]) == ({}, 2)
    logs = project.run("logs", "count").out
    assert "attempt 1 starts at step 0" in logs
    assert "attempt 2 starts at step 0" not in logs
    assert "reached step 20 with count-" in logs
    assert kube.everything() == kube.names("pvc")


def test_a_job_that_is_deleted_before_its_result_is_seen_is_lost_and_not_run_again(project, kube):
    project.write("jobs/a.yaml", "run: sleep 600")
    project.apply()
    kube.kubectl("delete", "job", "--all")
    project.reaches("job/a", "LOST", reconcile=True)
    project.apply("--wait")
    eventually(lambda: kube.everything() == [])


def test_a_lone_pod_comes_back_with_its_files_and_secrets_and_no_skyops_running(project, kube, monkeypatch):
    monkeypatch.setenv("SKYOPS_SECRET_TOKEN", "canary-1")
    kube.kubectl("create", "secret", "generic", "mine", "--from-literal=word=canary-22")
    project.write("volumes/v.yaml", "size: 1")
    project.write("src/big", os.urandom(3_000_000))
    project.write(
        "jobs/a.yaml",
        """
        workdir: src
        volumes: {/data: v}
        secrets: {TOKEN: , OTHER: {from: kubernetes, name: mine, key: word}}
        run: |
          echo "$(wc -c < big) $TOKEN ${#TOKEN} $OTHER ${#OTHER} $(df /dev/shm | tail -n 1 | cut -d' ' -f1)"
          [ -e /data/first ] || { touch /data/first; echo waiting; sleep 600; }
        """,
    )
    project.apply()
    says(project, "a", "waiting")
    assert "canary" not in json.dumps(kube.get("jobs,pods,configmaps")) + project.state_file.read_text()
    kube.evict(*kube.running())
    eventually(lambda: kube.get("jobs")[0]["status"].get("succeeded"))
    monkeypatch.delenv("SKYOPS_SECRET_TOKEN")
    project.run("reconcile")
    assert project.status("job/a")["status"] == "SUCCEEDED"
    assert project.run("logs", "a").out == "3000000 *** 8 *** 9 tmpfs\n"
    assert kube.names("secrets") == ["mine"]


@pytest.mark.parametrize("how", ["evict", "delete", "force"])
def test_a_gang_that_loses_a_pod_frees_the_others_by_itself_and_is_recovered(project, kube, how):
    project.write("jobs/a.yaml", "num_nodes: 2\nrun: '[ $SKYOPS_ATTEMPT = 2 ] || { echo up; sleep 600; }'")
    project.apply()
    says(project, "a", "[rank 0] up\n[rank 1] up")
    victim = kube.running()[1]
    if how == "evict":
        kube.evict(victim)
    else:
        kube.kubectl("delete", "pod", victim, "--wait=false", *["--force", "--grace-period=0"] * (how == "force"))
    eventually(lambda: {pod["status"]["phase"] for pod in kube.get("pods")} <= {"Failed"}, 90)
    row = project.reaches("job/a", "SUCCEEDED", reconcile=True)
    assert (row["attempt"], row["restarts"], row["recoveries"]) == (2, 0, 1)


def test_a_failure_keeps_every_ranks_log_and_counts_as_a_restart(project, kube):
    project.write(
        "jobs/a.yaml",
        """
        num_nodes: 2
        resources: {job_recovery: {max_restarts_on_errors: 1}}
        run: |
          echo "$SKYPILOT_NODE_RANK $SKYPILOT_NUM_NODES $SKYPILOT_CLUSTER_INFO" $SKYPILOT_NODE_IPS
          [ $SKYPILOT_NODE_RANK = 0 ] && sleep 600 || exit 143
        """,
    )
    assert "exited with 143 on rank 1" in project.apply("--wait", code=1).err
    assert (project.status("job/a")["restarts"], kube.everything()) == (1, [])
    head, worker = (line["text"] for line in project.run("logs", "a", "--attempt", "2", "--json").json["lines"])
    assert head.startswith('0 2 {"cluster_name": "a", "cloud": "Kubernetes", "region": "real", "zone": null} 10.244.0.')
    assert (worker[1:], len(set(head.split()[-2:]))) == (head[1:], 2)


def test_running_out_of_memory_is_a_failure(project, kube):
    limits = "config: {kubernetes: {set_pod_resource_limits: true}}"
    project.write(
        "jobs/a.yaml",
        f"resources: {{cpus: 0.5, memory: 48Mi}}\n{limits}\nrun: x=$(head -c 300000000 /dev/zero | tr '\\0' a)",
    )
    project.apply("--wait", code=1)
    row = project.status("job/a")
    assert (row["status"], row["exit_code"], row["attempt"]) == ("FAILED", 137, 1)


def test_files_too_large_for_secrets_are_sent_to_the_pods(project, kube):
    project.write("src/big", os.urandom(20_000_000))
    project.write("jobs/a.yaml", "num_nodes: 2\nworkdir: src\nrun: wc -c < big")
    project.apply()
    assert kube.names("secrets") == []
    project.reaches("job/a", "SUCCEEDED", reconcile=True)  # pods that are slow to get a place wait for their files
    assert project.run("logs", "a").out == "[rank 0] 20000000\n[rank 1] 20000000\n"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("resources: {image_id: 'docker:localhost/rig/absent:1'}", "the image localhost/rig/absent:1 cannot be pulled"),
        ("secrets: {T: {from: kubernetes, name: absent}}", 'secret "absent" not found'),
        ("resources: {priority_class: absent}", "no PriorityClass with name absent"),
    ],
)
@pytest.mark.parametrize("kind", ["job", "cluster"])
def test_what_can_never_start_is_an_error_that_says_so(project, kube, kind, spec, words):
    project.write(f"{kind}s/a.yaml", spec)
    error = project.apply(code=1).err.splitlines()[-1]
    assert (words in error, "capacity" in error) == (True, False)
    if kind == "job":
        assert (project.status("job/a")["status"], kube.everything()) == ("FAILED_PRECHECKS", [])


def test_pod_config_priority_class_and_a_user_who_is_not_root(project, kube):
    kube.cluster.kubectl("create", "priorityclass", kube.name, "--value=7")
    project.write(
        "jobs/a.yaml",
        f"""
        resources: {{priority_class: {kube.name}, labels: {{team: x}}, memory: 64Mi}}
        config:
          kubernetes:
            custom_metadata: {{annotations: {{note: mine}}}}
            pod_config:
              spec:
                securityContext: {{runAsUser: 1234}}
                containers:
                  - {{name: any, env: [{{name: EXTRA, value: given}}], resources: {{limits: {{memory: 1Gi}}}}}}
        run: touch ~/file && echo $EXTRA $(id -u) && sleep 600
        """,
    )
    assert project.warnings() == []
    project.apply()
    says(project, "a", "given 1234")
    (pod,) = kube.get("pods")
    assert (pod["spec"]["priority"], pod["metadata"]["labels"]["team"], pod["metadata"]["annotations"]["note"]) == (
        7,
        "x",
        "mine",
    )
    assert pod["spec"]["securityContext"] == {"runAsUser": 1234, "fsGroupChangePolicy": "OnRootMismatch"}
    assert pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "50m", "memory": "64Mi"},
        "limits": {"memory": "1Gi"},
    }
    assert project.process("exec", "a", "--", "id -u").out == "1234\n"


def test_a_pipeline_passes_data_through_a_claim_and_survives_lost_state(project, kube):
    project.write("volumes/v.yaml", "size: 1")
    project.write("clusters/dev.yaml", "setup: echo up")
    stage = "volumes: {~/v: {name: v, sub_path: a/b}}\nrun: "
    project.write("jobs/a.yaml", f"{stage}echo passed > ~/v/file; sleep 8\n---\n{stage}cat ~/v/file")
    project.apply()
    before = kube.names("pvc,configmaps")
    shutil.rmtree(project.folder / ".skyops")
    assert "foreign_lineage" in project.blocks()
    assert project.run("state", "recover", "--json").json["recovered"] == ["cluster/dev", "job/a", "volume/v"]
    assert project.actions() == {}
    project.apply("--wait")
    assert project.run("logs", "a").out.endswith("==> stage a-1, attempt 1\npassed\n")
    assert kube.names("pvc,configmaps") == before


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"initContainers": [{"name": "first", "image": IMAGE, "command": ["false"]}]}, "first exited with 1"),
        (
            {
                "volumes": [{"name": "v", "secret": {"secretName": "absent"}}],
                "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
            },
            'secret "absent" not found',
        ),
    ],
)
def test_a_pod_that_can_never_start_fails_the_job_and_says_why(project, kube, spec, said):
    project.write("jobs/a.yaml", json.dumps({"run": "true", "config": {"kubernetes": {"pod_config": {"spec": spec}}}}))
    project.apply("--wait", code=1)
    row = project.status("job/a")
    assert (row["status"], row["attempt"], said in row["detail"]) == ("FAILED_PRECHECKS", 1, True)


def test_a_failure_outlasts_its_pod(project, kube):
    project.write("jobs/a.yaml", "run: sleep 5; exit 3")
    project.apply()
    eventually(lambda: kube.get("jobs")[0]["status"].get("failedIndexes"))
    kube.kubectl("delete", "pods", "--all")
    assert project.status("job/a")["status"] == "FAILED"


def test_hostile_text_stays_text_in_manifests(project, kube):
    expected, _ = hostile.job(project, 100, labels=False)
    project.apply("--wait")
    assert project.run("logs", "a").out == expected
    hostile.job(project, 100, labels=True)
    project.edit("jobs/a.yaml", "envs:", "rerun: 2\nenvs:")
    assert "is no valid label" in project.blocks()["no_offer"]
