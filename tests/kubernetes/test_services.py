"""Services as Deployments, and job groups, on pods that really run."""

import itertools
import re

import pytest

from tests.rigs.kube import IMAGE
from tests.rigs.project import eventually

pytestmark = pytest.mark.slow

CLIENT = """
while :; do
  exec 3<>/dev/tcp/$0/8080 && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && said=$(tail -n 1 <&3) || said=
  echo "${said:-lost}"
  sleep 0.05
done
"""


def serve(project, version, *, service="replicas: 2", page="index.html", more=""):
    run = f"echo starting {version}; mkdir -p www && echo {version} > www/{page} && exec httpd -f -p 8080 -h www"
    project.write("services/web.yaml", f"service: {{{service}}}\nresources: {{ports: 8080}}\nrun: {run}\n{more}")


def test_a_rollout_loses_no_request_and_a_bad_version_leaves_the_old_one_serving(project, kube):
    serve(project, "v1")
    project.apply()
    row = project.status("web")
    assert (row["status"], row["ready"], [each["ready"] for each in row["replicas"]]) == ("READY", 2, [True, True])
    host = row["endpoints"][0].removesuffix(":8080")
    kube.kubectl("run", "client", f"--image={IMAGE}", "--restart=Never", "--command", "--", "bash", "-c", CLIENT, host)
    eventually(lambda: "client" in kube.running() and "v1" in kube.kubectl("logs", "client"))
    serve(project, "v2")
    project.apply()
    pods = [each["name"] for each in project.status("web")["replicas"]]
    serve(project, "v3", service="replicas: 2, readiness_probe: {path: /, initial_delay_seconds: 2}", page="other")
    project.edit("services/web.yaml", "8080", "8081")
    assert "did not pass its readiness probe in time" in project.apply(code=1).err
    assert re.findall("starting v.", project.run("logs", "web", "--attempt", "3").out) == ["starting v3"]
    row = project.status("web")
    assert (row["status"], [each["name"] for each in row["replicas"]]) == ("DEGRADED", pods)
    replies = list(itertools.dropwhile(lambda line: line != "v1", kube.kubectl("logs", "client").splitlines()))
    assert (set(replies), replies[-1]) == ({"v1", "v2"}, "v2")
    assert len(replies) > 100
    serve(project, "v2", service="replicas: 1")
    project.apply()
    (left,) = project.status("web")["replicas"]
    assert left["name"] in pods
    assert project.process("exec", "web", "--", "cat www/index.html").out == "v2\n"
    project.run("destroy", "-y")
    assert (kube.everything(), kube.names("deployments,replicasets")) == (["client"], [])


def test_kubernetes_replaces_a_replica_by_itself_and_hand_edits_are_drift(project, kube):
    serve(project, "v1", service="replicas: 1", more="volumes: {~/scratch: {size: 1Gi, labels: {a: b}}}")
    project.apply()
    (pod,), (name,), (claim,) = kube.running(), kube.names("deployments"), kube.get("pvc")
    assert claim["metadata"]["labels"] == {"a": "b"}
    kube.evict(pod)
    eventually(lambda: (row := project.status("web"))["ready"] == 1 and row["replicas"][0]["name"] != pod)
    kube.kubectl("scale", "deployment", name, "--replicas=0")
    kube.kubectl("delete", "service", name)
    (drift,) = project.run("drift", "--json", code=2).json["drift"]
    assert [each["path"] for each in drift["fields"]] == ["service.replicas", "services"]
    project.run("drift", "--heal")
    project.state_file.unlink()
    project.run("state", "recover")
    assert (project.status("web")["status"], project.actions()) == ("READY", {})


def test_a_first_version_that_fails_holds_nothing(project, kube):
    serve(project, "v1", more="setup: exit 3")
    assert "setup exited with 3" in project.apply(code=1).err
    eventually(lambda: kube.names("pods") == [])
    assert project.actions() == {"service/web": "create"}


def test_a_replica_of_several_nodes_is_kept_by_skyops(project, kube):
    serve(project, "v1", service="replicas: 1", more="num_nodes: 2")
    project.apply()
    (endpoint,), head = project.status("web")["endpoints"], kube.running()[0]
    assert kube.kubectl("exec", head, "--", "wget", "-qO-", f"http://{endpoint}") == "v1\n"


def test_the_tasks_of_a_group_find_each_other_by_name_whichever_user_they_run_as(project, kube):
    project.write(
        "jobs/g.yaml",
        """
        name: g
        execution: parallel
        primary_tasks: client
        ---
        name: data_server
        run: echo served > index.html; httpd -f -p 8080
        ---
        name: client
        config: {kubernetes: {pod_config: {spec: {securityContext: {runAsUser: 1000}}}}}
        run: |
          until wget -qO- http://data_server-0.$SKYPILOT_JOBGROUP_NAME:8080 2>/dev/null; do sleep 1; done
        """,
    )
    project.apply("--wait")
    assert project.run("logs", "job/g/client").out == "served\n"
    eventually(lambda: project.run("reconcile") and kube.everything() == [])


def test_a_pools_second_job_runs_on_its_second_pod(project, kube):
    project.write("clusters/pool.yaml", "pool: {workers: 2}")
    for name, then in (("a", "sleep 600"), ("b", "true")):
        project.write(f"jobs/{name}.yaml", f"cluster: pool\nrun: echo $SKYPILOT_NODE_RANK ${{HOSTNAME##*-}}; {then}")
    project.apply()
    project.reaches("b", "SUCCEEDED")
    assert (project.run("logs", "a").out, project.run("logs", "b").out) == ("0 0\n", "0 1\n")
