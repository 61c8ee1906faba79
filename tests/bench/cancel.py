"""How long `cancel` of a job that prints 10,000 lines a second takes, as a whole process. `make bench-cancel` runs it.

Arguments choose parts: any of local, ssh. It fails if the target is missed.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.rigs.hosts import Hosts
from tests.rigs.project import Project
from tests.rigs.slow_link import SlowLink

RUNS = 3
ROUND_TRIP = 0.06
PRINTING_SECONDS = 3  # before the cancel
MOST_SECONDS = 3  # beyond what the handler takes
CASES = ((1, 0), (2, 0), (2, 2))  # the nodes, and the seconds that the handler takes
TRAIN = """
    import itertools, os, signal, sys, time

    def save(*_):
        time.sleep(float(os.environ["HANDLER_SECONDS"]))
        os.write(1, b"saved\\n")
        os._exit(0)

    signal.signal(signal.SIGTERM, save)
    began = time.monotonic()
    for batch in itertools.count():
        lines = (f"step {100 * batch + index} loss 0.4312 lr 0.0003 grad_norm 1.27\\n" for index in range(100))
        os.write(1, "".join(lines).encode())
        time.sleep(max(0, began + (batch + 1) / 100 - time.monotonic()))
    """


def skyops(project, *words):
    command = [Path(sys.executable).with_name("skyops"), *words]
    return subprocess.run(command, cwd=project.folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def time_cancel(project, name, nodes, handler_seconds):
    spec = {
        "num_nodes": nodes,
        "workdir": "src",
        "envs": {"HANDLER_SECONDS": str(handler_seconds)},
        "run": "exec python3 train.py",
    }
    project.write(f"jobs/{name}.yaml", json.dumps(spec))
    project.apply()
    project.reaches(name, "RUNNING")
    time.sleep(PRINTING_SECONDS)
    began = time.perf_counter()
    skyops(project, "cancel", name)
    seconds = time.perf_counter() - began
    log = skyops(project, "logs", name)
    assert log.count("saved\n") == nodes, "the stored log lacks what the handler printed"
    assert log.count("\n") > nodes * 10_000 * (PRINTING_SECONDS - 1), "the job printed too slowly"
    return seconds


def measure(project, title):
    project.write("src/train.py", TRAIN)
    met = True
    for nodes, handler_seconds in CASES:
        names = (f"train-{nodes}-{handler_seconds}-{run}" for run in range(RUNS))
        times = [time_cancel(project, name, nodes, handler_seconds) for name in names]
        median = statistics.median(times)
        missed = median > MOST_SECONDS + handler_seconds
        figures = f"{median:.2f} s ({min(times):.2f} to {max(times):.2f})"
        print(f"{title}, {nodes} node(s), a handler of {handler_seconds} s: {figures}{' MISSED' if missed else ''}")
        met = met and not missed
    return met


def on_local(project, stack):
    stack.callback(project.run, "destroy", "--yes")
    return measure(project, "local")


def over_ssh(project, stack):
    hosts = stack.enter_context(Hosts(project.scratch))

    def through_slow_link(match):
        link = stack.enter_context(closing(SlowLink(match[1], int(match[2]), ROUND_TRIP)))
        return f"HostName {match[1]}\n  Port {link.port}"

    hosts.config.write_text(re.sub(r"HostName (\S+)\n  Port (\d+)", through_slow_link, hosts.config.read_text()))
    project.configure(f"infra: {json.dumps({'ssh': hosts.settings})}")
    return measure(project, f"SSH with a {ROUND_TRIP * 1000:.0f} ms round trip")


PARTS = {"local": on_local, "ssh": over_ssh}


def main(parts):
    met = True
    for part in parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="skyops-bench-") as folder, ExitStack() as stack:
            scratch = Path(folder)
            os.environ["SKYOPS_HOME"] = str(scratch / "home")
            project = Project(scratch / "repo", scratch)
            met = PARTS[part](project, stack) and met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
