"""skyops and OpenTofu side by side on a real API server, as whole processes. `make bench` runs it.

Arguments choose parts: any of 10, 1000, jobs, 10000.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.rigs import kube
from tests.rigs.project import Project

TOFU = Path(os.environ.get("TOFU_PREFIX", "/opt/skyops-tofu"))
PACKAGES = ("opentofu=1.11.5", "terraform-provider-kubernetes=3.1.0")
AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived", "ResponseStarted"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}
PROVIDER = """
terraform {
  required_providers {
    kubernetes = { source = "registry.terraform.io/hashicorp/kubernetes" }
  }
}
provider "kubernetes" { config_path = "%s" }
"""
CLAIM = """
resource "kubernetes_persistent_volume_claim_v1" "%(name)s" {
  metadata {
    name      = "%(name)s"
    namespace = "%(namespace)s"
    labels    = { team = "t%(team)d" }
  }
  spec {
    access_modes = ["ReadWriteOnce"]
    resources { requests = { storage = "%(size)dGi" } }
  }
  wait_until_bound = false
}
"""


@dataclass
class Figure:
    seconds: float
    requests: int
    megabytes: float  # of the largest process

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.requests:,} requests, {self.megabytes:.0f} MB"


class Side:
    """One tool's project of so many volumes, each in a file, in a namespace of its own."""

    def __init__(self, cluster, scratch, count):
        self.namespace = kube.Namespace(cluster)
        self.scratch = scratch / self.namespace.name
        self.project, self._log = Project(self.scratch / "repo", self.scratch), cluster.folder / "logs/audit.log"
        kube.write_kubeconfig(self.scratch / "kubeconfig", bench=self.namespace)
        self.env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.prepare()
        for index in range(count):
            self.volume({"name": f"v{index}", "size": 1 + index % 50, "team": index % 7})
        self.commit()

    def commit(self):
        self.project.git("add", "-A")
        self.project.git("-c", "user.name=bench", "-c", "user.email=bench@example.com", "commit", "-qm", "volumes")

    def measure(self, *words):
        """Only a run that exits with 0 counts, which for a plan means that it found no change."""
        before, began = self._log.stat().st_size, time.perf_counter()
        with (self.scratch / "output").open("w+") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            child = subprocess.Popen([self.program, *words], cwd=self.project.folder, env=self.env, **streams)
            _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - began, status
        assert status == 0, (self.scratch / "output").read_text()[-2000:]
        time.sleep(0.3)
        with self._log.open("rb") as log:
            log.seek(before)
            requests = sum(f":{self.namespace.name}:skyops".encode() in line for line in log)
        return Figure(seconds, requests, usage.ru_maxrss / 1024)


class Skyops(Side):
    program = Path(sys.executable).with_name("skyops")

    def prepare(self):
        self.env |= {"KUBECONFIG": str(self.scratch / "kubeconfig"), "SKYOPS_HOME": str(self.scratch / "home")}
        self.project.configure("infra: {kubernetes: {}}")

    def volume(self, facts):
        self.project.write(f"volumes/{facts['name']}.yaml", "size: {size}Gi\nlabels: {{team: t{team}}}".format(**facts))

    def apply(self):
        return self.measure("apply", "-y")

    def plan(self, *, cold=False):
        if cold:
            shutil.rmtree(self.scratch / "home", ignore_errors=True)
        return self.measure("plan", "--detailed-exitcode")

    def finish_jobs(self, count):
        """This cluster has no node, so the jobs are applied behind one that is held, and then marked as done."""
        self.project.write("jobs/gate.yaml", "secrets: {NEVER_SET: null}\nrun: 'true'")
        for index in range(count - 1):
            self.project.write(
                f"jobs/j{index}.yaml", f"depends_on: job/gate\nenvs: {{N: {index}}}\nrun: python train.py"
            )
        self.project.edit("skyops.yaml", "{}", "{autoscaling: true}")
        self.commit()
        subprocess.run([self.program, "apply", "-y"], cwd=self.project.folder, env=self.env, capture_output=True)
        state = json.loads(self.project.state_file.read_text())
        assert len(state["records"]) == count
        for record in state["records"].values():
            record |= {"pending": None, "detail": "", "at": record["offers"][0][0], "launched": True, "stood": True}
            record["run"] |= {"status": "SUCCEEDED", "ended": time.time(), "exit_code": 0}
        self.project.state_file.write_text(json.dumps(state))


class Tofu(Side):
    program = TOFU / "bin/tofu"

    def prepare(self):
        mirror = f'provider_installation {{\n filesystem_mirror {{ path = "{TOFU}/plugins" }}\n}}'
        self.env |= {"TF_CLI_CONFIG_FILE": str(self.project.write("../tofu.rc", mirror)), "CHECKPOINT_DISABLE": "1"}
        self.project.write("main.tf", PROVIDER % (self.scratch / "kubeconfig"))
        self.project.write(".gitignore", ".terraform*")
        self.measure("init")

    def volume(self, facts):
        self.project.write(f"{facts['name']}.tf", CLAIM % (facts | {"namespace": self.namespace.name}))

    def apply(self):
        return self.measure("apply", "-auto-approve")

    def plan(self):
        return self.measure("plan", "-detailed-exitcode")


def medians(repeats=5, **runs):
    """They take turns, so that each meets the same noise."""
    rounds = [[run() for run in runs.values()] for _ in range(repeats)]
    return [sorted(each, key=lambda figure: figure.seconds)[repeats // 2] for each in zip(*rounds, strict=True)]


def row(work, ours, other=None, name="OpenTofu"):
    ratio = f"{ours.seconds / other.seconds:.2f}x the time of {name}" if other else ""
    if other and other.seconds > 2 * ours.seconds:
        ratio = f"{other.seconds / ours.seconds:.1f}x faster"
    print(f"| {work} | {ours} | {other if other and name == 'OpenTofu' else ''} | {ratio} |", flush=True)


def compare(cluster, scratch, parts):
    print("| Work | skyops | OpenTofu | |\n|---|---|---|---|")
    if "10" in parts:
        ours, theirs = Skyops(cluster, scratch, 10), Tofu(cluster, scratch, 10)
        ours.apply(), theirs.apply()
        row("No-change plan, 10 volumes", *medians(ours=ours.plan, theirs=theirs.plan))
    applied = cold = warm = None
    if "1000" in parts:
        pairs = [(Skyops(cluster, scratch, 1000), Tofu(cluster, scratch, 1000)) for _ in range(3)]
        (ours, theirs), (our_next, their_next) = pairs[0], map(iter, zip(*pairs, strict=True))
        applied, tofu = medians(3, ours=lambda: next(our_next).apply(), theirs=lambda: next(their_next).apply())
        row("Apply, 1,000 volumes", applied, tofu)
        cold, warm, tofu = medians(cold=lambda: ours.plan(cold=True), warm=ours.plan, theirs=theirs.plan)
        row("No-change plan, 1,000 volumes, empty cache", cold, tofu)
        row("No-change plan, 1,000 volumes, warm cache", warm, tofu)
    if "jobs" in parts:
        (ours := Skyops(cluster, scratch, 0)).finish_jobs(2000)
        row("No-change plan, 2,000 finished jobs, warm cache", *medians(ours=ours.plan), warm, "1,000 volumes")
    if "10000" in parts:
        row("Apply, 10,000 volumes", (ours := Skyops(cluster, scratch, 10000)).apply(), applied, "1,000")
        large = medians(cold=lambda: ours.plan(cold=True), warm=ours.plan)
        row("No-change plan, 10,000 volumes, empty cache", large[0], cold, "1,000")
        row("No-change plan, 10,000 volumes, warm cache", large[1], warm, "1,000")


def main():
    if why := kube.obstacle():
        sys.exit(why)
    if not Tofu.program.exists():
        subprocess.run(["micromamba", "create", "-yq", "-p", TOFU, "-c", "conda-forge", *PACKAGES], check=True)
    with tempfile.TemporaryDirectory(prefix="skyops-bench-") as scratch:
        (folder := Path(scratch, "kube")).mkdir()
        (folder / ".kube-rig").touch()
        (folder / "audit.yaml").write_text(json.dumps(AUDIT))
        try:
            done = kube.rig("up", folder, "--no-node")
            assert not done.returncode, done.stderr
            (cluster := kube.Cluster(folder)).prepare(with_node=False)
            compare(cluster, Path(scratch), sys.argv[1:] or ["10", "1000", "jobs", "10000"])
        finally:
            kube.rig("down", folder)


if __name__ == "__main__":
    main()
