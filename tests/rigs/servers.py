"""Real Gitea and MinIO servers, installed if absent and started once for all test processes."""

import fcntl
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

AS_ROOT = os.geteuid() == 0
_DEFAULT = "/opt/skyops-forge-rig" if AS_ROOT else f"{tempfile.gettempdir()}/skyops-forge-rig-{os.geteuid()}"
PREFIX = Path(os.environ.get("FORGE_RIG_PREFIX", _DEFAULT))
PACKAGES = ["gitea=1.25.5", "minio-server=2025.01.20.14.49.07", "actionlint=1.7.12"]
ENVIRONMENT = dict(os.environ)  # as it was before any test, with the machine's own package sources
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_children = {}

GITEA_SETTINGS = """\
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
DOMAIN = 127.0.0.1
ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = Warn
"""


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextmanager
def locked(path):
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def installing():
    """One process at a time may change the machine: `apt-get update` does not wait, and `useradd` can add twice."""
    return locked(Path(tempfile.gettempdir()) / f"skyops-install-{os.geteuid()}.lock")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def _obstacle():
    if all((PREFIX / "bin" / name).exists() for name in ("gitea", "minio", "actionlint")):
        return None
    if not (micromamba := shutil.which("micromamba", path=ENVIRONMENT.get("PATH"))):
        return "installing Gitea, MinIO and actionlint needs micromamba"
    command = [micromamba, "create", "-y", "-q", "-p", PREFIX, "-c", "conda-forge", *PACKAGES]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return f"the forge rig could not be installed: {done.stderr.strip()[-500:]}" if done.returncode else None


def program(shared, name):
    verdict = shared / "servers.verdict"
    with locked(shared / "servers.lock"):
        if not verdict.exists():
            verdict.write_text(_obstacle() or "")
    if reason := verdict.read_text():
        unavailable(reason)
    return PREFIX / "bin" / name


def _once(shared, name, start, user=""):
    """What `start` returned in the first process to ask.

    A server gets a folder of its own, since only its owner may enter pytest's.
    """
    path, record = program(shared, name), shared / f"{name}{user}.started"
    with locked(shared / f"{name}{user}.lock"):
        if not record.exists():
            folder = Path(tempfile.mkdtemp(prefix=f"skyops-{name}-"))
            (shared / f"{folder.name}.server").symlink_to(folder)
            record.write_text(json.dumps(start(path, folder)))
        return json.loads(record.read_text())


def _serve(command, folder, health, **options):
    with (folder / "output").open("w") as log:
        child = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
        )
    _children[child.pid] = child
    (folder / "pid").write_text(str(child.pid))

    def healthy():
        assert child.poll() is None, (folder / "output").read_text()
        with suppress(OSError), direct.open(health, timeout=5):
            return True

    wait_for(healthy, health)


def _runs_in(pid, folder):
    """A recorded pid may since have been given to a stranger."""
    words = subprocess.run(["ps", "-ww", "-o", "args=", "-p", str(pid)], capture_output=True, text=True).stdout
    return folder.name in words


def stop_all(shared):
    for link in shared.glob("*.server"):
        folder = link.readlink()
        with suppress(FileNotFoundError, ProcessLookupError):
            pid = int((folder / "pid").read_text())
            if _runs_in(pid, folder):
                os.killpg(pid, signal.SIGKILL)
                wait_for(lambda pid=pid, folder=folder: not _runs_in(pid, folder), "a server to end")
            if child := _children.pop(pid, None):
                child.wait()
        shutil.rmtree(folder, ignore_errors=True)
        link.unlink()
    for record in shared.glob("*.started"):
        record.unlink()


@dataclass
class Minio:
    endpoint: str
    user: str
    secret: str

    @property
    def env(self):
        return {
            "AWS_ACCESS_KEY_ID": self.user,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
        }

    @cached_property
    def client(self):
        import boto3

        session = boto3.Session(self.user, self.secret, region_name="us-east-1")
        return session.client("s3", endpoint_url=self.endpoint)

    def bucket(self):
        name = f"t-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name


def _start_minio(path, folder):
    address, user, secret = f"127.0.0.1:{free_port()}", "tests", secrets.token_hex(16)
    env = {"HOME": str(folder), "PATH": os.defpath, "MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": secret}
    env |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [path, "server", "--quiet", "--address", address, folder / "data"]
    _serve(command, folder, f"http://{address}/minio/health/cluster", env=env)
    return {"endpoint": f"http://{address}", "user": user, "secret": secret}


def minio(shared):
    return Minio(**_once(shared, "minio", _start_minio))


def empty_minio(shared):
    """This process's own, with no buckets: skyops looks at all of them, and would find other tests' marks."""
    server = Minio(**_once(shared, "minio", _start_minio, str(os.getpid())))
    for bucket in (each["Name"] for each in server.client.list_buckets()["Buckets"]):
        for each in server.client.list_objects_v2(Bucket=bucket).get("Contents", ()):
            server.client.delete_object(Bucket=bucket, Key=each["Key"])
        server.client.delete_bucket(Bucket=bucket)
    return server


@dataclass
class Gitea:
    url: str
    tokens: dict  # of the users "author" and "bot"


def _start_gitea(path, folder):
    port, settings = free_port(), folder / "app.ini"
    settings.write_text(GITEA_SETTINGS.format(folder=folder, port=port))
    options = {"env": {"HOME": str(folder), "PATH": f"{path.parent}:{os.defpath}", "GITEA_WORK_DIR": str(folder)}}
    account = pwd.getpwnam("nobody") if AS_ROOT else pwd.getpwuid(os.geteuid())
    options["env"]["USER"] = account.pw_name
    if AS_ROOT:  # which Gitea refuses to run as
        options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        for each in (folder, settings):
            os.chown(each, account.pw_uid, account.pw_gid)

    def run(*words):
        done = subprocess.run([path, "-c", settings, *words], cwd=folder, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("migrate")
    tokens = {}
    for name in ("author", "bot"):
        who = ["--username", name, "--email", f"{name}@example.com"]
        run("admin", "user", "create", *who, "--random-password", "--must-change-password=false")
        scopes = "all" if name == "author" else "write:repository,write:issue,read:user"
        made = run("admin", "user", "generate-access-token", "--username", name, "--scopes", scopes, "--raw")
        tokens[name] = made.split()[-1]
    url = f"http://127.0.0.1:{port}"
    _serve([path, "-c", settings, "web"], folder, f"{url}/api/healthz", **options)
    return {"url": url, "tokens": tokens}


def gitea(shared):
    return Gitea(**_once(shared, "gitea", _start_gitea))
