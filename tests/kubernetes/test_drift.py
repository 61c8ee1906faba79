"""Drift, and reads that fail, against the real API server."""

import json

import pytest

from tests.rigs import kube as rigs
from tests.rigs.kube_proxy import Proxy
from tests.rigs.project import eventually

pytestmark = pytest.mark.slow

CLUSTER = "resources: {ports: [80, 81, 443], labels: {a: x, b: y}}\nenvs: {A: 1, B: 2}"


@pytest.fixture
def proxy(project, kube):
    with Proxy(project.scratch / "kubeconfig") as running:
        yield running


def drifted(project, *words, code=2):
    found = project.run("drift", "--json", *words, code=code).json["drift"]
    return {each["address"]: [each["type"], *(field["path"] for field in each["fields"])] for each in found}


def test_hand_edits_and_hand_deletions_are_drift_and_are_healed(project, kube):
    project.write("volumes/v.yaml", "size: 1\nlabels: {team: x}")
    project.write("clusters/dev.yaml", f"{CLUSTER}\nsetup: touch ~/tool")
    project.apply()
    (claim,), (job,) = kube.names("pvc"), kube.names("jobs")
    kube.kubectl("label", "pvc,job", "--all", "theirs=free")
    project.run("drift")
    kube.kubectl("label", "--overwrite", "pvc", claim, "team=y")
    kube.kubectl("label", "job", job, "a-")
    kube.kubectl("patch", "job", job, "-p", '{"spec": {"parallelism": 2, "completions": 2}}')
    kube.kubectl("delete", "service", f"{job}-ports")
    changed = {
        "cluster/dev": ["changed", "num_nodes", "resources.labels.a", "resources.ports"],
        "volume/v": ["changed", "labels.team"],
    }
    assert drifted(project) == drifted(project, "--heal", code=0) == changed
    assert {"team": "x", "theirs": "free"}.items() <= kube.get("pvc")[0]["metadata"]["labels"].items()
    kube.kubectl("delete", "pvc,job", "--all")
    assert drifted(project) == {"cluster/dev": ["changed", "num_nodes"], "volume/v": ["missing"]}
    project.run("drift", "--heal")
    kube.kubectl("delete", "configmap", job)
    assert drifted(project) == {"cluster/dev": ["missing"]}
    project.run("drift", "--heal")
    assert (project.process("exec", "dev", "--", "test -e ~/tool").code, project.actions()) == (0, {})


def test_a_stopped_api_server_gives_exit_1_and_changes_nothing(project, shared):
    doomed = rigs.Namespace(rigs.start(shared, "doomed", "--no-node"))
    rigs.write_kubeconfig(project.scratch / "kubeconfig", doomed=doomed)
    project.configure("infra: {kubernetes: {}}")
    project.write("volumes/v.yaml", "size: 1")
    project.apply()
    rigs.rig("down", doomed.cluster.folder)
    before = project.state_file.read_bytes()
    assert drifted(project, code=1) == drifted(project, "--heal", code=1) == {"volume/v": ["unknown"]}
    assert "does not answer" in project.run("destroy", "-y", "--delete-data", code=1).out
    assert project.state_file.read_bytes() == before
    project.run("state", "rm", "volume/v")  # row 17: a cluster that is really dead needs no answer


def test_row_7_quantities_compare_by_value(project, kube):
    project.write("volumes/v.yaml", "size: 3072Mi\nconfig: {storage_class_name: pool}")
    project.write("volumes/w.yaml", "size: 1Gi")
    project.write("clusters/dev.yaml", "resources: {cpus: 100m, memory: 3072Mi}\nvolumes: {~/w: w}")
    project.apply()
    assert kube.get("pods")[0]["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "100m", "memory": "3Gi"}
    project.edit("clusters/dev.yaml", "cpus: 100m, memory: 3072Mi", "cpus: 0.1, memory: 3")
    grow = ("patch", "pvc", kube.names("pvc")[1], "-p")
    kube.kubectl(*grow, json.dumps({"spec": {"resources": {"requests": {"storage": "1073741824"}}}}))
    assert (project.actions(), drifted(project, code=0)) == ({}, {})
    kube.kubectl(*grow, json.dumps({"spec": {"resources": {"requests": {"storage": "2G"}}}}))
    project.edit("volumes/w.yaml", "1Gi", "2Gi")
    assert [(each["before"], each["after"]) for each in project.plan()["changes"][0]["fields"]] == [(1.862645, 2)]


def test_row_8_order_is_no_change_and_reads_are_paged_lists_by_label(project, kube, proxy):
    project.write("clusters/dev.yaml", CLUSTER)
    for name in "abc":
        project.write(f"volumes/{name}.yaml", "size: 1\nlabels: {a: x, b: y}")
    project.apply()
    proxy.requests.clear()
    assert project.actions() == {}
    assert [("labelSelector=" in each) for each in proxy.requests] == [False] + [True] * 6  # the namespace, then lists
    proxy.page = 1
    assert [project.actions() for _ in range(3)] == [{}] * 3
    project.edit("clusters/dev.yaml", "b: y", "b: z")
    assert project.fields() == {"resources.labels.b": "z"}


def test_row_9_defaults_are_ignored_and_an_override_does_not_converge_or_loop(project, kube):
    project.write("volumes/free.yaml", "size: 1")
    project.write("volumes/fixed.yaml", "size: 1\nconfig: {storage_class_name: pool}")
    with rigs.admission(
        kube, PersistentVolumeClaim=[{"op": "add", "path": "/spec/storageClassName", "value": "forced"}]
    ):
        for _ in range(2):
            assert "volume/fixed: does not converge: config.storage_class_name" in project.apply(code=1).err
            uids = [each["metadata"]["uid"] for each in kube.get("pvc")]
        assert project.actions() == {"volume/fixed": "create"}
        project.edit("volumes/fixed.yaml", "pool", "forced")
        project.apply()
    assert [each["metadata"]["uid"] for each in kube.get("pvc")] == uids


def test_row_10_what_admission_changed_is_not_drift_and_makes_no_writes(project, kube, proxy):
    project.write("volumes/v.yaml", "size: 1\nlabels: {team: x}")
    project.write("clusters/dev.yaml", CLUSTER)
    sidecar = {"name": "sidecar", "image": rigs.IMAGE, "command": ["sleep", "600"]}
    label = {"op": "add", "path": "/metadata/labels/team", "value": "renamed"}
    with rigs.admission(
        kube,
        Pod=[
            {"op": "add", "path": "/spec/containers/0/resources/requests/memory", "value": "300Mi"},
            {"op": "add", "path": "/spec/tolerations/-", "value": {"key": "injected", "operator": "Exists"}},
            {"op": "add", "path": "/spec/containers/0", "value": sidecar},
        ],
        PersistentVolumeClaim=[{"op": "add", "path": "/spec/resources/requests/storage", "value": "5Gi"}, label],
    ):
        project.apply()
    assert (len(kube.get("pods")[0]["spec"]["containers"]), kube.get("pvc")[0]["metadata"]["labels"]["team"]) == (
        2,
        "renamed",
    )
    proxy.requests.clear()
    for _ in range(3):
        project.run("drift", "--heal")
    project.apply()
    assert proxy.writes() == []
    kube.kubectl("label", "--overwrite", "pvc", "--all", "team=hand")
    assert drifted(project) == {"volume/v": ["changed", "labels.team"]}


@pytest.mark.parametrize(
    ("status", "where"), [(500, "persistentvolumeclaims"), (403, "jobs"), (500, "continue="), (410, "continue=")]
)
def test_row_16_a_list_that_fails_is_unknown_and_not_empty(project, kube, proxy, status, where):
    for name in "abc":
        project.write(f"volumes/{name}.yaml", "size: 1\nlifecycle: {protect: false}")
    project.apply()
    project.remove("volumes/c.yaml")
    proxy.page, proxy.fault = 1, lambda path: status if where in path else None
    proxy.requests.clear()
    before = project.state_file.read_bytes()
    assert project.apply("--json", code=1).json["errors"][0]["code"] == "unreadable"
    assert set(map(tuple, drifted(project, "--heal", code=1).values())) == {("unknown",)}
    assert (proxy.writes(), project.state_file.read_bytes()) == ([], before)


def test_row_17_reads_that_time_out_change_nothing_and_wait_outlasts_them(project, kube, proxy):
    project.write("volumes/v.yaml", "size: 1")
    project.apply()
    before, proxy.fault = project.state_file.read_bytes(), lambda path: "hang"
    assert drifted(project, code=1) == {"volume/v": ["unknown"]}
    proxy.fault = lambda path: None
    assert (drifted(project, code=0), project.state_file.read_bytes()) == ({}, before)
    project.write("jobs/a.yaml", "run: sleep 10")
    waiting = project.spawn("apply", "-y", "--wait")
    eventually(lambda: "running" in waiting.stderr.readline())
    eventually(lambda: '"complete":true' in project.state_file.read_text())
    proxy.requests.clear()
    proxy.fault = lambda path: 503
    eventually(lambda: len(proxy.requests) > 7)
    proxy.fault = lambda path: None
    assert waiting.wait() == 0


def test_row_18_another_cluster_under_the_same_name_stops_the_run(project, kube, small):
    project.write("volumes/v.yaml", "size: 1")
    project.apply()
    rigs.write_kubeconfig(project.scratch / "kubeconfig", real=rigs.Namespace(small.cluster, kube.name))
    errors = project.run("destroy", "-y", "--delete-data", "--json", code=1).json["errors"]
    assert (errors[0]["code"], project.run("state", "list").out) == ("wrong_target", "volume/v\n")
    rigs.write_kubeconfig(project.scratch / "kubeconfig", other=small, real=kube)  # another current context
    assert "it is now not in use" in project.blocks()["wrong_target"]
    project.edit("skyops.yaml", "image:", "contexts: [real, other]\n    image:")  # one more is no mismatch
    assert project.actions() == {}


@pytest.mark.parametrize(("method", "destroy"), [("PATCH", "false"), ("DELETE", "true")])
def test_a_write_that_meets_another_is_tried_again(project, kube, proxy, method, destroy):
    project.write("volumes/v.yaml", "size: 1")
    project.apply()
    (project.folder / "volumes/v.yaml").unlink()
    with (project.folder / "skyops.yaml").open("a") as settings:
        settings.write(f"\nremoved: [{{address: volume/v, destroy: {destroy}}}]\n")
    proxy.requests.clear()
    proxy.fault = lambda _: 409 if proxy.writes() == proxy.requests[-1:] else None
    project.apply()
    assert [each.split()[0] for each in proxy.writes()] == [method] * 2
    assert len(kube.get("pvc")) == (destroy == "false")
