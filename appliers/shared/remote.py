"""A shell behind a command that works as `ssh HOST` does: it takes one line of shell, and 255 means no connection."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from skyops.appliers.node.scripts import standalone_script
from skyops.appliers.shared.runs import exports
from skyops.specs.model.errors import Fatal, Transient


@dataclass(frozen=True)
class RemoteShell:
    command: Callable[[bool], Sequence[str]]  # given whether it needs a terminal
    name: str
    activity: str = ""
    prefix: Callable[[bool], str] = lambda _: ""  # what leads from the login to the node; given the same
    wrap: Callable[[str], str] = str  # of the whole line

    def run(self, script: str, stdin: bytes = b"") -> bytes:
        command = self._argv(script, tty=False)
        try:
            done = subprocess.run(command, input=stdin, capture_output=True, start_new_session=True)
        except FileNotFoundError:
            raise Fatal(f"{command[0]} is not on PATH") from None
        said = " ".join(done.stderr.decode(errors="replace").replace("@@", "").split())
        if "Host key verification failed" in said:
            raise Fatal(f"{self.name} does not have the host key that was pinned for it, or none is: check known_hosts")
        if done.returncode == 255:
            raise Transient(f"SSH cannot reach {self.name}: {said[-300:] or 'the connection closed'}")
        if done.returncode:
            raise Fatal(said or f"a script on {self.name} exited with {done.returncode}")
        return done.stdout

    def attach(self, argv: Sequence[str], envs: Mapping[str, str]) -> int:
        session = shlex.join(
            ["bash", "-c", standalone_script("node/session.sh", activity=self.activity), "skyops-exec", *argv]
        )
        with subprocess.Popen(self._argv(f"{exports(envs)}exec {session}", tty=os.isatty(0) and os.isatty(1))) as child:
            while True:
                try:
                    return child.wait()
                except KeyboardInterrupt:
                    child.send_signal(signal.SIGTERM)

    def _argv(self, script: str, *, tty: bool) -> list[str]:
        return [*self.command(tty), self.wrap(f"{self.prefix(tty)}bash --norc -c {shlex.quote(script)}")]
