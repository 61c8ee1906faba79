"""What reading a 200 MB log costs, and how fast secrets are masked. `make bench-logs` runs it.

Arguments choose parts: any of local, git, s3, lines, masking. It fails if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.rigs import servers
from tests.rigs.project import Project, eventually

MEGABYTES = 200
RUNS = 7
MOST_CPU_RATIO, MOST_MEMORY, LEAST_MASKING_SPEED = 1.5, 100, 20
TRAINING_LINES = (
    f"seq -f 'epoch 3 step %.0f loss 0.4312 lr 0.0003 grad_norm 1.27 tokens/s 48211' 9999999 | head -c {MEGABYTES}M"
)
ODD_LOGS = {
    "one line": f"head -c {MEGABYTES}M /dev/zero | tr '\\0' x",
    "a bar with no newline": f"{TRAINING_LINES} | tr '\\n' '\\r'",
}
# A small parent of its own, because a process starts with the peak memory of the one that made it.
METER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(bool(status))
"""


class Cost(NamedTuple):
    cpu: float  # seconds, with the processes that it started
    megabytes: float  # of the largest process

    def __str__(self):
        return f"{self.cpu:.2f} s of CPU, {self.megabytes:.0f} MB"


def measure(project, *words):
    command = [sys.executable, "-S", "-c", METER, Path(sys.executable).with_name("skyops"), *words]
    done = subprocess.run(command, cwd=project.folder, check=True, capture_output=True, text=True)
    return Cost(*map(float, done.stdout.split()))


def summary(costs):
    return Cost(statistics.median(cost.cpu for cost in costs), max(cost.megabytes for cost in costs))


def compare_tail(project, title):
    """The two commands take turns, so that the machine's load weighs on both alike."""
    pairs = [(measure(project, "status"), measure(project, "logs", "a", "--tail", "5")) for _ in range(RUNS)]
    status, tail = map(summary, zip(*pairs, strict=True))
    ratio = tail.cpu / status.cpu
    met = ratio <= MOST_CPU_RATIO and tail.megabytes < MOST_MEMORY
    print(f"{title}: status {status}; --tail 5 {tail}; {ratio:.2f}x{'' if met else '  MISSED'}")
    return met


def read_log(folder, title, script, settings="", *, running=False):
    project = Project(folder / "repo", folder)
    project.configure(settings)
    project.write("jobs/a.yaml", f"run: |\n  {script}; touch @/printed; while [ -e @/printed ]; do sleep 1; done")
    project.publish()
    project.apply()
    try:
        eventually((folder / "printed").exists, seconds=300)
        met = compare_tail(project, f"{title}, running") if running else True
    finally:
        (folder / "printed").unlink(missing_ok=True)
    print(f"{title}, storing it: {measure(project, 'apply', '--yes', '--wait')}")
    met = compare_tail(project, f"{title}, stored") and met
    print(f"{title}, all of it: {measure(project, 'logs', 'a')}; as JSON {measure(project, 'logs', 'a', '--json')}")
    return met


def local(folder):
    return read_log(folder, "local", TRAINING_LINES, running=True)


def git(folder):
    return read_log(folder, "git", TRAINING_LINES, "state: git\nlogs: {max_size: 1GB}")


def s3(folder):
    try:
        minio = servers.minio(folder)
        os.environ.update(minio.env)
        return read_log(folder, "S3", TRAINING_LINES, f"state: s3://{minio.bucket()}")
    finally:
        servers.stop_all(folder)


def lines(folder):
    results = [
        read_log(folder / str(number), title, script, running=True)
        for number, (title, script) in enumerate(ODD_LOGS.items())
    ]
    return all(results)


def masking(folder):
    """The job times its own printing. A pipe holds little, so that is as slow as the masking behind it."""
    project = Project(folder / "repo", folder)
    os.environ["SKYOPS_SECRET_TOKEN"] = "hf_" + os.urandom(16).hex()
    project.write(
        "jobs/a.yaml",
        f"""
        secrets: {{TOKEN: }}
        run: |
          {TRAINING_LINES} > @/lines
          date +%s.%N >> @/times; cat @/lines; date +%s.%N >> @/times
          echo; echo "token $TOKEN"
        """,
    )
    project.apply("--wait")
    assert project.run("logs", "a", "--tail", 1).out == "token ***\n"
    began, ended = map(float, project.lines("times"))
    speed = MEGABYTES / (ended - began)
    print(f"masking: {speed:.0f} MB a second{'' if speed >= LEAST_MASKING_SPEED else '  MISSED'}")
    return speed >= LEAST_MASKING_SPEED


def main():
    parts = {part.__name__: part for part in (local, git, s3, lines, masking)}
    for role in ("AUTHOR", "COMMITTER"):
        os.environ.update({f"GIT_{role}_NAME": "bench", f"GIT_{role}_EMAIL": "bench@example.com"})
    results = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(prefix="skyops-bench-") as scratch:
            os.environ["SKYOPS_HOME"] = f"{scratch}/home"
            results.append(parts[name](Path(scratch)))
        print(f"load average after {name}: {os.getloadavg()[0]:.1f}", flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
