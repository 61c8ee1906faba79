"""Runs, written once over a `Shell`: start a rank, read its records and logs, and end it."""

import io
import json
import math
import shlex
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from skyops.appliers.node.scripts import NodePath, standalone_script
from skyops.appliers.shared import identity, mounts
from skyops.specs.model.errors import Fatal
from skyops.specs.model.infra import STREAMS, Launch, Mark, Progress, Rank, Run, Shell, Stream
from skyops.specs.model.resources import Autostop
from skyops.specs.model.spec import VARIABLE, WORKDIR, Serving, is_under, short_name
from skyops.specs.model.value import digest
from skyops.templates import render

LOG_CHUNK = 4 << 20
# On the script's first line, so that bash counts lines as the user does. `conda activate` needs conda's own function.
_PRELUDE = "[ ! -f ~/.bashrc ] || . ~/.bashrc; "
_CONDA = (
    "declare -F conda >/dev/null || conda() { local hook; hook=$(command conda shell.bash hook) || return; "
    'eval "$hook"; conda "$@"; }; '
)


@dataclass(frozen=True)
class Seat:
    """Where one rank runs."""

    rank: int  # on a cluster, the node's
    folder: str  # for its records and logs; not in the node's home, which autostop may wipe
    token: str  # NAME.RANK, which names the rank among all processes of its machine
    addresses: Sequence[str] = ()
    gpus: float = 0
    cloud: str = ""
    region: str | None = None
    gang: str = ""  # a folder that all ranks of this attempt share, where there is one
    activity: str = ""  # the cluster's, so that autostop waits for this run
    zone: str | None = None
    piped: bool = False  # logs go to standard output, for the infra to keep, and not to files
    identity: str = ""  # `s3` or `gs`, on a VM whose metadata server has credentials for those buckets
    owned: bool = True  # the node is not the user's own machine, so what scripts lack may be installed on it
    bind: str = ""  # the address that a replica listens on, where nodes share a machine
    hosts: str = ""  # lines for /etc/hosts, which scripts then see in a mount namespace
    unshare: str = ""  # the options that make one
    claim: str = ""  # one more word for the command line of its supervisor or keeper
    peer_folders: Sequence[str] = ()  # the `folder` of every rank, which this node may see if homes are shared


def start(shell: Shell, run: Run, seat: Seat, launch: Launch) -> None:
    """Returns once the rank has a start record. If it had one already, nothing more is started."""
    folder, words = shlex.quote(seat.folder), shlex.join((seat.token, seat.claim, run_argument(run.mark)))
    script = f"""umask 077 && mkdir -p {folder} && inbox=$(mktemp -d {folder}/in.XXXXXX) && umask 022 || exit
tar -xmf - -C "$inbox" && [ -e "$inbox/whole" ] || {{ rm -rf "$inbox"; exit 1; }}
set -m
SKYOPS_ADDRESSES={shlex.quote(chr(10).join(seat.addresses))} bash "$inbox/supervisor.sh" {words} &
"""
    shell.run(script, tar(payload(run, seat, launch)))


def keep(shell: Shell, seat: Seat) -> None:
    """Start the keeper of a cluster's node, which turns it off as `set_timer` says."""
    script, words = shlex.quote(f"{seat.folder}/keep.sh"), shlex.join((seat.token, seat.claim))
    line = f"cat >{script} && cd / && set -m && {{ bash {script} {words} & }}"
    shell.run(line, standalone_script("node/keeper.sh", activity=seat.activity).encode(errors="surrogateescape"))


def set_timer(shell: Shell, seat: Seat, autostop: Autostop | None, *, alone: bool = True) -> None:
    """A node that is not `alone`, and shares no folder with the others, only notes that it is idle."""
    file, words = shlex.quote(f"{seat.activity}/autostop"), timer(autostop).split(" ")
    line = " ".join(words if alone or not autostop else (words[0], "wait", words[2]))
    shell.run(f"cat >{file}.new && mv {file}.new {file}", line.encode())


def payload(run: Run, seat: Seat, launch: Launch) -> dict[str, bytes]:
    """The files that the node script finds beside itself. It gets its rank and its peers from its starter.

    `whole` comes last, to show that none was cut off.
    """
    task = run.task
    # A guest with files of its own gets a workdir of its own: other jobs on the cluster keep theirs.
    private = task.cluster is not None and task.workdir is not None
    workdir = shlex.quote(f"{seat.folder}/workdir") if private else node_path(WORKDIR)

    def destination(key: str) -> str:
        if key == "workdir" or is_under(key, WORKDIR):
            return workdir + (shlex.quote(rest) if (rest := key.removeprefix("workdir").removeprefix(WORKDIR)) else "")
        return node_path(key)

    sources = sorted(task.content.keys() & {"workdir", *task.file_mounts}, key=lambda key: (key != "workdir", key))
    files = {f"{index}.tar": launch.bundle(task.content[key]) for index, key in enumerate(sources)}
    node = render(
        "node/run.sh",
        count=task.num_nodes,
        gang=seat.gang,
        activity=seat.activity,
        workdir=workdir,
        deliveries=[
            (name, destination(key), digest(key)[:12], task.content[key])
            for name, key in zip(files, sources, strict=True)
        ],
        max_duration=task.max_duration,
        resident=run.resident,
        secret_refs=task.secret_refs,
        piped=seat.piped,
        first=run.mark.node,
        gpus=run.gpus,
        owned=seat.owned,
        enters=seat.hosts and seat.unshare,
        scratch=[destination(path) for path in task.inline_volumes],
        probe=task.service and task.service.readiness_probe,
        port=task.service and task.service.ports,
        buckets=bool(run.buckets),
        mounts=bool(task.cluster) or any(each.mode != "COPY" for each in run.buckets),  # a guest has its cluster's
    )
    texts = {"supervisor.sh": node, "secrets.sh": secrets_script(launch.secrets)}
    if task.service:
        texts["secrets.sh"] += f"request={shlex.quote(request(task.service, launch.secrets))}\n"
        texts["secrets.sh"] += f"SKYOPS_BIND={shlex.quote(seat.bind)}\n"
    if seat.hosts:
        texts["enter.sh"] = render("node/enter.sh", hosts=seat.hosts)
    if task.setup or task.run:
        texts["tools.sh"] = render("node/tools.sh")
    name = task.cluster or short_name(run.mark.address)
    gpus = len(run.gpus) or math.ceil(seat.gpus)
    info = json.dumps({"cluster_name": name, "cloud": seat.cloud, "region": seat.region, "zone": seat.zone})
    for stage, text, prefix in (("setup", task.setup, "SKYPILOT_SETUP_"), ("run", task.run, "SKYPILOT_")):
        if text:
            ours = {"SKYPILOT_CLUSTER_INFO": info, f"{prefix}NUM_GPUS_PER_NODE": str(gpus)}
            own = f'export {prefix}NODE_RANK="$6" {prefix}NODE_IPS="$7"\n'
            texts[f"{stage}.env"] = exports({"PYTHONUNBUFFERED": "1", **run.envs, **ours}) + own
            texts[f"{stage}.sh"] = f"{_PRELUDE}{_CONDA * ('conda' in text)}{text}\n"
    if run.buckets:
        texts["buckets.env"] = f'export SKYOPS_NODE_HOME="$HOME"\n{exports(run.envs)}'
        files |= mounts.files(run, launch, destination, seat.identity)
    return files | {name: text.encode(errors="surrogateescape") for name, text in texts.items()} | {"whole": b""}


def secrets_script(secrets: Mapping[str, str]) -> str:
    """Logs are masked line by line, so each line of a value is a mask; the longest first, as one may hold another."""
    lines = {line.strip() for value in secrets.values() for line in value.splitlines()}
    whole = {value.strip() for value in secrets.values()}
    masks = sorted((line for line in lines if line and (line in whole or len(line) > 3)), key=len, reverse=True)
    return f"secrets={shlex.quote(exports(secrets))}\nmasks=({shlex.join(masks)})\n"


def request(service: Serving, secrets: Mapping[str, str]) -> str:
    """The readiness probe as it goes over the wire."""

    def filled(text: str, escape: Callable[[str], str]) -> str:
        return VARIABLE.sub(lambda it: escape(secrets[n]) if (n := it[1] or it[2]) in secrets else it[0], text)

    probe = service.readiness_probe
    body = filled(probe.post_data or "", lambda value: json.dumps(value)[1:-1])
    headers = {"host": f"localhost:{service.ports}", "user-agent": "skyops"}
    headers |= {"content-type": "application/json"} if probe.post_data else {}
    headers |= {name.lower(): filled(text, lambda v: " ".join(v.split())) for name, text in probe.headers.items()}
    headers |= {"connection": "close"} | ({"content-length": str(len(body.encode()))} if body else {})
    path = quote(filled(probe.path, partial(quote, safe="")), safe="/?&=%:@+,;")
    lines = (f"{'POST' if body else 'GET'} {path} HTTP/1.1", *(f"{key.title()}: {v}" for key, v in headers.items()))
    return "\r\n".join((*lines, "", body))


def timer(autostop: Autostop | None) -> str:
    """The line that a keeper reads from its `autostop` file."""
    if not autostop:
        return ""
    return f"{round(autostop.idle_minutes * 60)} {'down' if autostop.down else 'stop'} {autostop.wait_for}\n"


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def tar(files: Mapping[str, bytes], mode: int = 0o600) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(data), mode
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def node_path(path: str) -> str:
    return str(NodePath(path))


def probe(shell: Shell, folders: Sequence[str]) -> list[tuple[int | None, Rank]]:
    """For each folder, the supervisor's process id while it lives, and where the rank stands."""
    lines = _control(shell, "print_statuses", folders).decode().splitlines() if folders else []
    return [parse_probe(line, folder) for line, folder in zip(lines, folders, strict=True)]


def parse_probe(line: str, where: str) -> tuple[int | None, Rank]:
    try:
        pid, progress, code, ended = (None if word == "-" else word for word in line.split())
        rank = Rank(Progress(progress or ""), int(code) if code else None, float(ended) if ended else None)
        return int(pid) if pid else None, rank
    except ValueError:
        raise Fatal(f"the exit record in {where} is damaged") from None


def halt(shell: Shell, variable: str, seats: Sequence[Seat]) -> None:
    """End the supervisors or keepers of these seats, and every process that carries `variable` with their token.

    That is `SKYOPS_RUN` for one run, or `SKYOPS_NODE`, which a node's shell sets to `TOKEN;`, for all on a node.
    """
    _control(shell, "halt", [variable, *(word for seat in seats for word in (seat.folder, seat.token))])


def stop(shell: Shell, folder: str, *, signal: str = "TERM") -> float:
    """Tell one rank to stop, and leave its records and logs. Returns the seconds that it may still take."""
    return float(_control(shell, "stop_rank", [folder, signal]))


def stop_by_mark(shell: Shell, mark: Mark) -> float:
    """Like `stop`, for every rank of the run with this mark on a node. It needs no folder, so it suits any applier."""
    return max(map(float, _control(shell, "stop_ranks_with_argument", [run_argument(mark)]).split()))


def run_argument(mark: Mark) -> str:
    """The argument by which `stop_by_mark` finds a run's supervisors."""
    return f"skyops:run={identity.id_of(mark, 'run')};"


def log(shell: Shell, folder: str, stream: Stream, offset: int) -> bytes:
    return _control(shell, "print_log", [f"{folder}/{stream}.log", str(offset), str(LOG_CHUNK)])


def log_sizes(shell: Shell, folder: str) -> dict[Stream, int]:
    sizes = map(int, _control(shell, "print_log_sizes", [folder]).split())
    return dict(zip(STREAMS, sizes, strict=True))


def _control(shell: Shell, function: str, arguments: Sequence[str]) -> bytes:
    """Call a function of control.sh."""
    words = "".join(f"{word}\0" for word in (function, *arguments))
    return shell.run(standalone_script("node/control.sh") + "call_from_input", words.encode(errors="surrogateescape"))
