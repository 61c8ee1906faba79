"""A reader's position in one stream, which lasts from one poll to the next and from the node to the store."""

import codecs
from collections.abc import Iterator

from skyops.reconciler.logs.output import Text, Writer
from skyops.reconciler.logs.sources import RankLog
from skyops.reconciler.state.log_store import Gap, size_text

_SLICE = 64 << 10  # small, as a prefix or JSON can make a slice of empty lines a hundred times longer
_FIRST_BYTES = 1024


class Cursor:
    def __init__(self, writer: Writer, offset: int = 0) -> None:
        self.writer, self.offset = writer, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._inside_line = False
        self._first_bytes = b""  # of the stream, if this cursor has read them

    def rewind_if_replaced(self, log: RankLog) -> Iterator[Text]:
        """A kubelet starts a new log when one is full. A copy that only lags, in a bucket, starts as before."""
        size = log.sizes.get(self.writer.stream, 0)
        if not (log.growing and 0 < size < self.offset):
            return
        first_bytes = log.read(self.writer.stream, 0, min(size, _FIRST_BYTES))
        if isinstance(first_bytes, bytes) and not self._first_bytes.startswith(first_bytes):
            yield from self.end_line()
            self.offset, self._first_bytes = 0, b""

    def read_to(self, log: RankLog, end: int) -> Iterator[Text]:
        while self.offset < end and (data := log.read(self.writer.stream, self.offset, end)):
            if isinstance(data, Gap):
                yield from self.note(f"{size_text(data.end - self.offset)} of this log left out here: {data.reason}")
                self.offset = data.end
                continue
            if self.offset == len(self._first_bytes) < _FIRST_BYTES:
                self._first_bytes += data[: _FIRST_BYTES - self.offset]
            self.offset += len(data)
            for start in range(0, len(data), _SLICE):
                yield from self._text(self._decoder.decode(data[start : start + _SLICE]))

    def end_line(self, *, growing: bool = False) -> Iterator[Text]:
        """Half a character at the end of a growing log is not damage, so it is not shown as such."""
        if not growing:
            yield from self._text(self._decoder.decode(b"", final=True))
        if self._inside_line:
            yield from self._text("\n")

    def note(self, message: str) -> Iterator[Text]:
        yield from self.end_line()
        yield Text(self.writer, f"[skyops] {' '.join(message.split())}.\n", note=True)

    def _text(self, text: str) -> Iterator[Text]:
        if text:
            self._inside_line = not text.endswith("\n")
            yield Text(self.writer, text)
