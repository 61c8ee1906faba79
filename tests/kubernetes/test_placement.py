"""Offers, queues and failover, with the real scheduler. The real node has two made-up H100s; `small` has one."""

import fcntl
import re

import pytest
import yaml

from skyops.appliers.kubernetes import access
from tests.rigs.kube import admission, write_kubeconfig
from tests.rigs.project import ROOT, eventually

pytestmark = pytest.mark.slow

TWO_GPUS = (
    "resources: {accelerators: 'H100:2', memory: 64Mi}\nfailover_after: 3s\nrun: echo $SKYPILOT_NUM_GPUS_PER_NODE"
)


@pytest.fixture
def both(project, kube, small, shared):
    """The GPUs are this test's alone."""
    write_kubeconfig(project.scratch / "kubeconfig", small=small, real=kube)
    project.edit("skyops.yaml", "image:", "contexts: [small, real]\n    image:")
    with (shared / "gpus.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        kube.close()
        eventually(lambda: not kube.names("pods"))


def places(project):
    return [offer["infra"] for offer in project.plan()["changes"][0]["offers"]]


@pytest.mark.usefixtures("both")
def test_a_job_goes_to_the_context_that_has_enough_gpus(project, kube, small):
    kube.allow_nodes(), small.allow_nodes()
    project.write("jobs/a.yaml", TWO_GPUS + "; sleep 600")
    assert places(project) == ["kubernetes/real"]
    project.apply()
    eventually(lambda: project.run("logs", "a").out == "2\n")
    assert (project.status("job/a")["infra"], small.everything()) == ("kubernetes/real", [])
    stock = project.run("offers", "--json").json["offers"]
    assert [(s["node"], s["accelerator"], s["gpus"]) for s in stock] == [
        ("small", "H100", 1),
        ("rig-node", "H100-80GB", 2),
    ]
    assert stock[1]["gpus_free"] == 0
    project.run("cancel", "a")
    assert re.search(r"rig-node .* H100-80GB +2 +2", project.run("offers").out)
    project.edit("jobs/a.yaml", "H100:2", "H100:4")
    assert "in small, its nodes have room for 0 of 1 pods" in project.blocks()["no_offer"]
    project.edit("jobs/a.yaml", "H100:4", "L4")
    assert "no node is known to have L4; it has H100" in project.blocks()["no_offer"]


@pytest.mark.usefixtures("both")
def test_with_the_inventory_unknown_a_job_fails_over_and_leaves_nothing_behind(project, kube, small):
    kube.cluster.kubectl("label", "--overwrite", "node", "rig-node", "nebius.com/gpu-name=H100")
    project.write("jobs/a.yaml", TWO_GPUS)
    assert "Set `gpu_label`" in project.blocks()["no_offer"]
    assert "unknown" in project.run("offers").out
    project.edit("skyops.yaml", "image:", "gpu_label: nebius.com/gpu-name\n    image:")
    assert places(project) == ["kubernetes/small", "kubernetes/real"]
    project.apply("--wait")
    row = project.status("job/a")
    assert (row["infra"], row["attempt"], project.run("logs", "a").out) == ("kubernetes/real", 1, "2\n")
    assert small.everything() == kube.everything() == []


@pytest.mark.usefixtures("both")
def test_with_no_offer_left_each_reason_is_the_schedulers_and_a_job_keeps_trying(project, kube, small):
    project.edit("skyops.yaml", "image:", "gpu_label: nebius.com/gpu-name\n    image:")
    kube.cluster.kubectl("label", "--overwrite", "node", "rig-node", "nebius.com/gpu-name=H100")
    project.write("clusters/a.yaml", TWO_GPUS.replace(":2", ":3"))
    error = project.apply(code=1).err
    assert re.search(r"kubernetes/small H100:3 +0/1 nodes are available", error)
    assert re.search(r"kubernetes/real H100:3 +0/1 nodes are available: 1 Insufficient nvidia.com/gpu", error)
    assert small.everything() == kube.everything() == []
    project.run("destroy", "-y")
    project.remove("clusters/a.yaml")
    project.write("jobs/a.yaml", "num_nodes: 2\n" + TWO_GPUS.replace("echo", "echo ran"))  # one of two would fit
    assert project.apply("--json").json["outcomes"][0]["outcome"] == "queued"
    watcher = project.spawn("reconcile", "--watch", "--interval", "0.5")
    eventually(
        lambda: project.run("events").out.count("no offer has capacity") >= 3, 120
    )  # the cluster's, and two rounds
    watcher.terminate()
    row = project.status("job/a")
    assert (row["status"], row["attempt"], project.run("logs", "a").out) == ("PENDING", 1, "")


def test_a_job_in_a_kueue_queue_waits_until_it_is_admitted(project, kube):
    """A webhook suspends the Job, as Kueue's does, and the test admits it."""
    project.write("jobs/a.yaml", "config: {kubernetes: {kueue: {local_queue_name: team}}}\nrun: echo ran")
    with admission(kube, Job=[{"op": "add", "path": "/spec/suspend", "value": True}]):
        assert project.apply("--json").json["outcomes"][0]["outcome"] == "queued"
    project.run("reconcile"), project.run("drift")
    (job,) = kube.get("jobs")
    assert (job["spec"]["suspend"], job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (True, "team")
    kube.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')
    assert project.reaches("job/a", "SUCCEEDED", reconcile=True)["attempt"] == 1


def test_a_quota_is_a_queue(project, kube):
    kube.kubectl("create", "quota", "none", "--hard=pods=0")
    eventually(lambda: kube.get("quota")[0]["status"].get("used"))
    project.write("jobs/a.yaml", "run: 'true'")
    assert "exceeded quota" in project.apply("--json").json["outcomes"][0]["detail"]
    kube.kubectl("delete", "quota", "none")
    project.apply("--wait")


def test_doctor_checks_both_roles(project, kube):
    def findings(code=0):
        return [
            (each["level"], each["message"]) for each in project.run("doctor", "--json", code=code).json["findings"][:2]
        ]

    assert [level for level, _ in findings()] == ["ok", "warning"]
    kube.allow_nodes()
    eventually(lambda: [level for level, _ in findings()] == ["ok", "ok"])
    kube.kubectl("patch", "role", "skyops", "--type=json", "-p", '[{"op": "remove", "path": "/rules/8"}]')
    assert findings(1)[0][1].endswith("the Role lacks: get pods/exec, create pods/exec.")
    project.edit("skyops.yaml", "image:", "contexts: [reall]\n    image:")
    assert "Did you mean `real`?" in findings(1)[0][1]


def test_the_documented_roles_are_the_ones_that_doctor_checks():
    for file, needed in (("rbac.yaml", access.ROLE), ("rbac-nodes.yaml", access.CLUSTER_ROLE)):
        documents = yaml.safe_load_all((ROOT / "examples/kubernetes" / file).read_text())
        rules = [rule for document in documents for rule in document.get("rules", ())]
        assert {name: tuple(rule["verbs"]) for rule in rules for name in rule["resources"]} == needed


def test_the_path_of_a_kubeconfig_starts_at_the_project(project, kube, monkeypatch):
    (project.scratch / "kubeconfig").rename(project.folder / "ours")
    project.configure("infra: {kubernetes: {kubeconfig: ours}}")
    project.write("volumes/v.yaml", "size: 1")
    monkeypatch.chdir(project.folder / "volumes")
    assert project.actions() == {"volume/v": "create"}


def test_doctor_refuses_two_contexts_of_one_namespace(project, kube):
    write_kubeconfig(project.scratch / "kubeconfig", one=kube, two=kube)
    project.configure("infra: {kubernetes: {contexts: [one, two]}}")
    assert "one and the same namespace" in project.run("doctor", code=1).err
