"""A plan names the files that an update changes on a cluster."""

import os
import shutil

import pytest

from tests.gitops.test_review import outside_code
from tests.gitops.test_upstream_refs import code, server  # noqa: F401


def files_of(project, *words):
    (change,) = project.plan(*words)["changes"]
    return change["files"]


def lists(files):
    return files["added"], files["changed"], files["removed"]


@pytest.fixture
def cluster(project):
    for name in ("src/same", "src/edited", "src/gone", "src/program", "src/shadowed", "conf/a", "one"):
        project.write(name, name)
    mounts = "{~/conf: conf, ~/single: one, shadowed: one}"
    project.write("clusters/dev.yaml", f"workdir: src\nfile_mounts: {mounts}")
    project.apply()
    return project


def test_a_plan_names_added_changed_and_removed_files_by_their_paths_on_the_node(cluster):
    for name in ("src/edited", "src/new/file", "src/shadowed"):
        cluster.write(name, "new")
    cluster.remove("src/gone")
    (cluster.folder / "src/program").chmod(0o755)
    cluster.edit("clusters/dev.yaml", "~/conf: conf, ~/single: one", "~/settings: conf, ~/single: src/edited")
    assert lists(files_of(cluster)) == (
        ["~/settings/a", "~/sky_workdir/new/file"],
        ["~/single", "~/sky_workdir/edited", "~/sky_workdir/program"],
        ["~/conf/a", "~/sky_workdir/gone"],
    )
    cluster.run("plan", "--out", saved := cluster.scratch / "saved")
    shown = [line.strip() for line in cluster.run("apply", saved).out.splitlines()]
    assert {"# files on its nodes: 2 added, 3 changed, 2 removed", "+ ~/settings/a", "- ~/conf/a"} <= set(shown)


def test_files_are_named_only_where_they_change_in_place(cluster):
    cluster.edit("clusters/dev.yaml", "workdir", "setup: 'true'\nworkdir")
    assert files_of(cluster) is None
    cluster.write("src/edited", "new")
    assert files_of(cluster, "--replace", "cluster/dev") is None
    (cluster.folder / "clusters/dev.yaml").rename(cluster.folder / "clusters/box.yaml")
    cluster.configure("moved: [{from: cluster/dev, to: cluster/box}]")
    assert lists(files_of(cluster)) == ([], ["~/sky_workdir/edited"], [])


def test_long_lists_are_cut_with_a_count(cluster):
    for number in range(1005):
        cluster.write(f"src/{number:04}", "new")
    files = files_of(cluster)
    assert (len(files["added"]), files["added_total"]) == (1000, 1005)
    assert "+ ~/sky_workdir/0019\n        # and 985 more added\n" in cluster.run("plan").out


def test_odd_file_names_stay_text(cluster):
    for name in ("a\n- b", "\x1b[2J", "é 中", os.fsdecode(b"\xff")):
        cluster.write(f"conf/{name}", "new")
    assert files_of(cluster)["added"] == ["~/conf/\x1b[2J", "~/conf/a\n- b", "~/conf/é 中", "~/conf/\\xff"]
    shown = {line.strip() for line in cluster.run("plan").out.splitlines()}
    assert {r'+ "~/conf/\u001b[2J"', r'+ "~/conf/a\n- b"', "+ ~/conf/é 中", r"+ ~/conf/\xff"} <= shown


@pytest.mark.parametrize("damage", ["removed", "garbled"])
def test_without_the_old_bundle_the_plan_says_so_and_keeps_its_digest(cluster, damage):
    cluster.write("conf/a", "new")
    digest, stored = cluster.plan()["digest"], cluster.state_file.parent / "bundles"
    for file in stored.iterdir():
        file.write_text("garbled")
    if damage == "removed":
        shutil.rmtree(stored)
    assert "cannot name the files that change. The stored copy" in cluster.run("plan").out
    assert (cluster.plan()["digest"], files_of(cluster)["changed_total"]) == (digest, None)


def test_a_git_workdirs_files_are_named_if_it_can_be_fetched(project, server, code):  # noqa: F811
    code.write("train.py", "one")
    code.commit()
    project.write("clusters/dev.yaml", f"workdir: {{url: '{code.url}'}}")
    project.apply()
    code.write("train.py", "two")
    commit = code.commit()
    assert lists(files_of(project)) == ([], ["~/sky_workdir/train.py"], [])
    server.fault = lambda method, path, body: (403, b"") if b"command=fetch" in body else None
    assert files_of(project)["unknown"].startswith(f"Cannot fetch {commit[:12]}")
    server.fault = None
    server.requests.clear()
    project.apply()
    assert sum(b"command=fetch" in body for _, _, body in server.requests) == 1


def test_a_review_lists_no_files_of_a_repository_that_the_pull_request_chose(cluster, code):  # noqa: F811
    code.write("private", "a")
    code.commit()
    base = cluster.commit()
    cluster.edit("clusters/dev.yaml", "workdir: src", f"workdir: {{url: '{code.url}'}}")
    cluster.commit()
    assert "~/sky_workdir/private" in files_of(cluster)["added"]
    assert files_of(cluster, "--base", base)["unknown"].startswith("A review does not fetch")


def test_the_comment_on_a_pull_request_names_the_files(team):
    team.project.write("src/edited", "one")
    team.project.write("src/gone", "one")
    team.project.write("clusters/dev.yaml", "workdir: src")
    team.publish()
    team.project.apply()
    body = team.review(team.propose({"src/edited": "two", "src/gone": None, "src/```\n@everyone <b>": "a"}))
    assert "\n!         ~/sky_workdir/edited\n-         ~/sky_workdir/gone\n" in body
    assert "@everyone" in body
    assert "@everyone" not in outside_code(body)
