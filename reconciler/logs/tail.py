"""Finds where the last lines of a stream begin, by reading backwards from its end."""

from typing import NamedTuple

from skyops.reconciler.logs.output import LONGEST_LINE
from skyops.reconciler.logs.sources import RankLog
from skyops.reconciler.state.log_store import Gap
from skyops.specs.model.infra import Stream

_FIRST_READ = 64 << 10
_LARGEST_READ = 4 << 20
_END_OF_LONG_LINE = 4 << 10  # what is shown of a line that is longer than `LONGEST_LINE`
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8


class Tail(NamedTuple):
    offset: int
    missing: int = 0  # lines that are left for earlier streams to supply
    inside_long_line: bool = False


def find_tail(log: RankLog, stream: Stream, lines: int) -> Tail:
    """The search stops early at a part that was cut out, and at a line that is too long to search through."""
    size = log.sizes.get(stream, 0)
    if not (size and lines):
        return Tail(size, missing=lines)
    end = line_end = size
    window = _FIRST_READ
    while end > 0:
        data, gap = _read_before(log, stream, end, window)
        start = end - len(data)
        position = len(data) - 1 if end == size else len(data)  # a final newline begins no line
        while (position := data.rfind(b"\n", 0, max(position, 0))) >= 0:
            if line_end - (start + position) > LONGEST_LINE:
                return _end_of_long_line(log, stream, line_end)
            line_end = start + position
            lines -= 1
            if not lines:
                return Tail(line_end + 1)
        if line_end - start > LONGEST_LINE:
            return _end_of_long_line(log, stream, line_end)
        if gap or not data:
            return Tail(gap.start if gap else end)
        end, window = start, min(4 * window, _LARGEST_READ)
    return Tail(0, missing=lines - 1)


def _end_of_long_line(log: RankLog, stream: Stream, line_end: int) -> Tail:
    """Of a progress bar, its last drawing."""
    data, _ = _read_before(log, stream, line_end, _END_OF_LONG_LINE)
    last_drawing = data[data.rstrip(b"\r\n").rfind(b"\r") + 1 :]
    return Tail(line_end - len(last_drawing.lstrip(_CONTINUATION_BYTES)), inside_long_line=True)


def _read_before(log: RankLog, stream: Stream, end: int, most: int) -> tuple[bytes, Gap | None]:
    """The bytes just before `end`, and the gap before them if that is why there are fewer than `most`."""
    chunks: list[bytes] = []
    gap = None
    offset = max(end - most, 0)
    while offset < end:
        chunk = log.read(stream, offset, end)
        if isinstance(chunk, Gap):
            chunks, gap, offset = [], chunk, chunk.end
        elif chunk:
            chunks.append(chunk)
            offset += len(chunk)
        else:
            return b"", None
    return b"".join(chunks), gap
