"""What a reader of logs yields, and how that is put together into lines."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from skyops.specs.model.infra import Stream

LONGEST_LINE = 1 << 20
"""No more than this of one line is held in memory, or searched through by `--tail`."""


class Section(NamedTuple):
    """One attempt of one stage."""

    uid: str
    stage: int
    attempt: int
    member: str | None  # the task of a group, or the replica of a service
    stage_name: str | None  # only where there are several stages
    several_ranks: bool


class Writer(NamedTuple):
    section: Section
    rank: int
    stream: Stream


class Text(NamedTuple):
    """Part of a stream. It may begin and end inside a line, but a stream's last text ends with a newline."""

    writer: Writer
    text: str
    note: bool = False  # a line of skyops' own, where bytes are missing


class NoOutput(NamedTuple):
    section: Section
    reason: str  # the rest of a sentence about the attempt


class Notice(NamedTuple):
    """A sentence for whoever watches, which is no part of the log."""

    section: Section
    message: str


Output = Text | NoOutput | Notice


class Line(NamedTuple):
    stage: int
    attempt: int
    rank: int
    stream: Stream
    text: str
    member: str | None = None


def whole_lines(outputs: Iterable[Output], *, release_bars: bool = False) -> Iterator[Output]:
    """Hold back each unfinished line until it ends, or grows past `LONGEST_LINE`.

    With `release_bars`, a line passes at once from its first carriage return on, so that it shows as it is drawn.
    """
    held: dict[Writer, str] = {}
    drawing: set[Writer] = set()
    for output in outputs:
        if not isinstance(output, Text):
            yield output
            continue
        writer = output.writer
        lines, newline, unfinished = (held.pop(writer, "") + output.text).rpartition("\n")
        if newline:
            drawing.discard(writer)
        if release_bars and "\r" in unfinished:
            drawing.add(writer)
        if writer in drawing or len(unfinished) > LONGEST_LINE:
            yield output._replace(text=lines + newline + unfinished)
            continue
        if newline:
            yield output._replace(text=lines + newline)
        if unfinished:
            held[writer] = unfinished
    for writer, unfinished in held.items():
        yield Text(writer, unfinished + "\n")


def split_lines(text: str) -> list[str]:
    """Only a newline ends a line, unlike in `str.splitlines`."""
    return text.removesuffix("\n").split("\n")
