"""`kill -9` in an apply, then one more apply. `KILLS` says how many random moments are tried on each infra."""

import os
import random
import re
import signal
import time
from collections import Counter
from itertools import zip_longest

import psutil
import pytest

from tests.clouds.conftest import api, site_of  # noqa: F401
from tests.kubernetes.conftest import kube  # noqa: F401
from tests.rigs.project import eventually, processes_under

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", "2"))


def named(ids):
    """From names such as `volume-v3-0a1b2c`: the spec's name, and the whole."""
    return [(re.search(r"\b[cjv]\d+\b", each)[0], each) for each in ids]


def local(project, request):
    """Each infra gives its own listing, how many objects there make one of each kind, and a field that replaces."""

    def census():
        homes = {each.pid for each in processes_under(project.scratch)}
        lines = {p.pid: " ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]) if p.pid in homes}
        jobs = (f"j{found[1]} {pid}" for pid, line in lines.items() if (found := re.match(r"sleep 9999(\d+)", line)))
        return named([*project.objects(), *jobs])

    return census, {"v": 1, "c": 1, "j": 2}, "cpus: 0.0{}"  # a job is a folder and a process


def kubernetes(project, request):
    namespace = request.getfixturevalue("kube")

    # A cluster is a ConfigMap, a Job, a Pod and a Service. A job has a Secret, and no ConfigMap.
    return lambda: named(namespace.everything()), {"v": 1, "c": 4, "j": 4}, "cpus: 0.0{}"


def aws(project, request):
    """Its VMs do not boot, so it has no jobs."""
    rig = request.getfixturevalue("site_of")("aws", boots=False).rig

    def census():
        ec2, vms = rig.client("ec2"), rig.instances()
        tagged = (*vms, *ec2.describe_volumes()["Volumes"], *ec2.describe_security_groups()["SecurityGroups"])
        names = {}  # roles and profiles are named as their group is
        for each in tagged:
            tags = {tag["Key"]: tag["Value"] for tag in each.get("Tags", ())}
            key = each.get("InstanceId") or each.get("VolumeId") or each["GroupName"]
            names[key] = tags.get("skyops:address") or tags.get("Name")
        return named(f"{names.get(line.split()[-1]) or 'c0'} {line}" for line in rig.leftovers())

    return census, {"v": 1, "c": 5}, "disk_size: 10{}"  # an instance, its disk, a group, a role and a profile


def declare(project, turn, size, *, jobs):
    """From one turn to the next, one of each kind goes and one comes, and a cluster is replaced."""
    for file in project.folder.glob("*s/*.yaml"):
        file.unlink()
    for number in (turn, turn + 1):
        project.write(f"volumes/v{number}.yaml", "size: 1")
        project.write(f"clusters/c{number}.yaml", f"resources: {{{size.format(1 + turn % 2)}}}")
        if jobs:
            project.write(f"jobs/j{number}.yaml", f"run: exec sleep 9999{number}")
    settings = (project.folder / "skyops.yaml").read_text().partition("removed:")[0]
    project.write("skyops.yaml", f"{settings}removed: [{{address: volume/v{turn - 1}, destroy: true}}]".encode())


def begin(project):
    """An apply that has shown its plan, and is about to write."""
    child = project.spawn("apply", "-y", "--allow-mass-delete")
    assert any(line.startswith("Plan:") for line in child.stdout), child.stderr.read()
    return child


@pytest.mark.parametrize("infra", [local, kubernetes, aws])
def test_no_kill_leaves_an_orphan_or_a_duplicate(project, request, infra):
    (census, parts, size), chance = infra(project, request), random.Random(KILLS)
    kills, turn, length, before = 0, 0, 0, set()
    while kills < KILLS:
        declare(project, turn := turn + 1, size, jobs="j" in parts)
        child, began = begin(project), time.monotonic()
        if turn > 2:  # the first two show how long it takes
            time.sleep(chance.uniform(0, length))
            child.kill()
        child.communicate()
        assert child.returncode in (0, -signal.SIGKILL)
        length = length if turn > 2 else time.monotonic() - began
        kills += "No changes" not in project.apply("--allow-mass-delete").out  # one that came too late does not count
        for number in (turn, turn + 1) if "j" in parts else ():
            assert project.reaches(f"j{number}", "RUNNING")["attempt"] == 1
        declared = {f"{kind}{number}": count for kind, count in parts.items() for number in (turn, turn + 1)}
        assert eventually(lambda declared=declared: Counter(name for name, _ in census()) == declared)
        now = set(census())
        staying = {each for each in before if each[0] in (f"v{turn}", f"j{turn}")}
        assert before & now == staying  # so the cluster was replaced, and nothing else was
        before = now
        assert project.run("drift", "--json").json["drift"] == []
    project.run("destroy", "-y", "--delete-data")
    assert eventually(lambda: not census())


def test_a_kill_after_each_kind_of_write_to_a_cloud(project, api):  # noqa: F811
    """A gang is made, and deleted, by a row of calls. The next run must get through those that are done already."""
    project.write("clusters/a.yaml", "resources: {ports: 80}")
    project.write("volumes/v.yaml", "size: 10")
    rounds = {}
    for command in (("apply", "-y"), ("destroy", "-y", "--delete-data")):
        seen = len(api.writes())
        project.run(*command)
        rounds[command] = list(dict.fromkeys(api.writes()[seen:])), len(api.leftovers())
    (made, count), (deleted, none) = rounds.values()
    assert (len(made) > 1, len(deleted) > 1, count > 1, none) == (True, True, True, 0)
    for writes in zip_longest(made, deleted):
        for (command, (_, count)), write in zip(rounds.items(), writes, strict=True):
            if write:
                child = project.spawn(*command)
                api.rig.after(write, child.kill)
                assert child.wait() == -signal.SIGKILL, write
            project.run(*command)
            # Azure's record of a deployment, which is free, may stay for as long as its gang does.
            assert len([each for each in api.leftovers() if not (count and "/deployments/" in each)]) == count, write
