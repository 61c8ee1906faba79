"""Progress on standard error: a plain line for each event and, on a terminal, a live view of what is under way."""

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from skyops.reconciler.render.terminal import Paint, is_live
from skyops.reconciler.workspace import Listener
from skyops.specs.model.state import Event

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_COLOURS = {"succeeded": "green", "ready": "green", "recovering": "yellow", "lost": "red", "degraded": "red"}
_MOST_SHOWN = 12


class Progress(Listener):
    def __init__(self) -> None:
        self._paint = Paint(sys.stderr)
        self._live: Live | None = None
        self._since: dict[tuple[str, str], float] = {}

    def event(self, event: Event) -> None:
        if event.type not in ("approved", "warning"):  # the plan or a notice has just said so
            colour = "red" if event.type.startswith("failed") else _COLOURS.get(event.type)
            detail = self._paint(f" ({event.message})") if event.message else ""
            self._print(f"{self._paint(event.address)}: {self._paint(event.type, colour)}{detail}")

    def notice(self, text: str) -> None:
        self._print(self._paint(text))

    def busy(self, activities: Mapping[str, str]) -> None:
        self._since = {each: self._since.get(each, time.monotonic()) for each in activities.items()}
        if not activities:
            self.close()
        elif not self._live and is_live(sys.stderr):
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, highlight=False)
            self._live = Live(console=console, get_renderable=self._view, transient=True, redirect_stdout=False)
            self._live.start()

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _view(self) -> "RenderableType":
        from rich.text import Text

        now, shown = time.monotonic(), list(self._since.items())
        spinner = "|/-\\"[int(now * 4) % 4]
        lines = [f"{spinner} {address}: {what} ({now - since:.0f}s)" for (address, what), since in shown[:_MOST_SHOWN]]
        return Text("\n".join(lines + [f"  and {len(shown) - _MOST_SHOWN} more"] * (len(shown) > _MOST_SHOWN)))

    def _print(self, line: str) -> None:
        if self._live:
            from rich.text import Text

            self._live.console.print(Text.from_ansi(line), soft_wrap=True)
        else:
            sys.stderr.write(line + "\n")
