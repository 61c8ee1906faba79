"""Work that the released skyops started on this machine or on SSH hosts, taken over by today's while it runs."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.hosts import Hosts
from tests.rigs.project import eventually, processes_under

pytestmark = pytest.mark.slow


@dataclass
class Infra:
    folder: Path  # that the test and all nodes can write
    half: str  # the resources of which it can hold two nodes, and no third
    processes: Callable[[], list]
    leftovers: Callable[[], list]


@pytest.fixture(params=["local", "ssh"])
def infra(request, project, stack):
    if request.param == "local":
        project.configure("infra: {local: {cpus: 8}}")
        return Infra(
            project.scratch,
            "{cpus: 4}",
            processes=lambda: processes_under(project.home),
            leftovers=lambda: list(project.home.glob("[!.]*")),
        )
    hosts = stack.enter_context(Hosts(project.scratch))
    project.configure(f"infra: {json.dumps({'ssh': hosts.settings})}")
    return Infra(hosts.folder, "{gpus: L4}", hosts.processes, hosts.leftovers)


def rows(run):
    return {row["address"]: row for row in run("status", "--json").json["resources"]}


def test_work_of_the_release_is_read_finished_stopped_and_deleted(project, release, infra):
    wait = f"until [ -e {infra.folder}/go ]; do sleep 0.2; done"
    project.write("src/note", "from git")
    project.write("volumes/data.yaml", "size: 1")
    project.write("clusters/dev.yaml", "num_nodes: 2\nworkdir: src\nsetup: echo set up >> ~/count; sleep 600 &")
    project.write("jobs/guest.yaml", "cluster: dev\nrun: echo guest; sleep 600")
    project.write("jobs/late.yaml", f"volumes: {{~/data: data}}\nrun: echo before; {wait}; echo after | tee ~/data/f")
    project.write(
        "jobs/gang.yaml",
        """
        num_nodes: 2
        resources: {cpus: 0.1}
        run: trap 'echo saved $SKYPILOT_NODE_RANK; exit' TERM; echo rank $SKYPILOT_NODE_RANK; sleep 600 & wait
        """,
    )
    release.run(project, "apply", "--yes")

    def all_running():
        seen = rows(lambda *words: release.run(project, *words))
        return seen if {row["status"] for row in seen.values()} == {"READY", "RUNNING"} else None

    before = eventually(all_running)

    assert project.actions() == {}
    assert project.run("drift").out == "No drift.\n"
    after = rows(project.run)
    for address, row in before.items():
        for key in ("id", "status", "path", "nodes"):
            assert after[address].get(key) == row.get(key), (address, key)
    eventually(lambda: project.run("logs", "job/late").out == "before\n")
    eventually(lambda: "rank 1" in project.run("logs", "job/gang").out)

    (infra.folder / "go").touch()
    assert project.reaches("job/late", "SUCCEEDED", reconcile=True)["attempt"] == 1
    assert project.run("logs", "job/late").out == "before\nafter\n"

    for job in ("job/gang", "job/guest"):
        project.run("cancel", job)
        assert project.status(job)["status"] == "CANCELLED"
    assert project.run("logs", "job/guest").out.startswith("guest\n")
    assert all(f"saved {rank}" in project.run("logs", "job/gang").out for rank in (0, 1))

    project.write("jobs/new.yaml", "cluster: dev\nrun: cat note ~/count")
    project.write("jobs/reader.yaml", "volumes: {~/data: data}\nrun: cat ~/data/f")
    project.apply()
    for job, output in {"job/new": "from git\nset up\n", "job/reader": "after\n"}.items():
        project.reaches(job, "SUCCEEDED", reconcile=True)
        assert project.run("logs", job).out == output
    assert project.status("volume/data")["path"] == before["volume/data"]["path"]

    project.run("destroy", "--yes", "--delete-data")
    assert infra.leftovers() == []
    eventually(lambda: not infra.processes())


def test_a_cluster_of_the_release_keeps_its_capacity_and_its_home_through_a_stop(project, release, infra):
    resources = f"resources: {infra.half}"
    project.write("clusters/dev.yaml", f"num_nodes: 2\n{resources}\nsetup: test -e ~/note || echo kept > ~/note")
    release.run(project, "apply", "--yes")
    home = Path(project.status("cluster/dev")["nodes"][1]["home"])
    (home / "note").write_text("edited\n")

    project.write("jobs/queued.yaml", f"{resources}\nrun: 'true'")
    project.apply()
    assert project.status("job/queued")["status"] == "PENDING"
    project.run("stop", "dev")
    project.reaches("job/queued", "SUCCEEDED", reconcile=True)
    project.run("start", "dev")
    assert (project.status("cluster/dev")["status"], (home / "note").read_text()) == ("READY", "edited\n")
