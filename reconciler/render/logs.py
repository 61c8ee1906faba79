"""Writes logs as text or as JSON, as they are read."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from skyops.reconciler.logs.output import NoOutput, Notice, Output, Section, Text, Writer, split_lines, whole_lines

_REDRAW = re.compile(r"\r(?=[^\r\n])")


class TextWriter:
    """Standard output gets the logs, with their headers and prefixes. Other remarks go to standard error."""

    def __init__(self, address: str, has_siblings: Callable[[Section], bool]) -> None:
        self._address, self._has_siblings = address, has_siblings
        self._headed: dict[Section, bool] = {}  # whether its header went to standard output
        self._last_section: dict[str, Section] = {}  # by uid
        self._open_line: Writer | None = None  # whose unfinished line was written last
        self._interrupted: set[Writer] = set()  # another writer has ended their unfinished line
        self._after_return = False

    def write_all(self, outputs: Iterable[Output]) -> None:
        try:
            for output in outputs:
                if isinstance(output, Text):
                    self._begin(output.writer.section)
                    self._write_text(output)
                elif isinstance(output, Notice):
                    self._remark(output.message)
                elif self._begin(output.section, has_output=False):
                    self._end_open_line()
                    sys.stdout.write(f"{_prefix(output.section)}[skyops] This attempt {output.reason}.\n")
                else:
                    self._remark(describe(self._address, output))
                sys.stdout.flush()
        finally:
            self._end_open_line()

    def _begin(self, section: Section, *, has_output: bool = True) -> bool:
        """Write the section's header if it is due. Returns whether the section has a header in standard output."""
        previous = self._last_section.get(section.uid)
        if previous != section:
            self._last_section[section.uid] = section
            self._headed[section] = bool(previous or section.stage_name or self._has_siblings(section))
            if self._headed[section]:
                self._end_open_line()
                sys.stdout.write(f"==> {_title(section)}\n")
            elif section.attempt > 1 and has_output:
                self._remark(f"==> {_title(section)}")
        return self._headed[section]

    def _write_text(self, output: Text) -> None:
        writer, text = output.writer, output.text
        if writer in self._interrupted:
            self._interrupted.remove(writer)
            text = text.lstrip("\r").removeprefix("\n")
            if not text:
                return
        if self._open_line != writer:
            self._end_open_line()
        if prefix := _prefix(writer.section, writer.rank):
            needs_prefix = self._open_line is None or (self._after_return and text[0] not in "\r\n")
            # A carriage return sends the cursor back over the prefix, so each drawing of a bar gets its own.
            body = _REDRAW.sub("\r" + prefix.replace("\\", "\\\\"), text)
            body = body[:-1].replace("\n", "\n" + prefix) + body[-1]
            sys.stdout.write(prefix + body if needs_prefix else body)
        else:
            sys.stdout.write(text)
        self._open_line = None if text.endswith("\n") else writer
        self._after_return = text.endswith("\r")

    def _end_open_line(self) -> None:
        if self._open_line:
            sys.stdout.write("\n")
            self._interrupted.add(self._open_line)
            self._open_line = None

    def _remark(self, message: str) -> None:
        sys.stdout.flush()
        sys.stderr.write(message + "\n")


class JsonWriter:
    """Writes one document, laid out as `json.dumps` would with an indent of 2."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._has_lines = False
        self._notes: list[dict[str, Any]] = []

    def write_all(self, outputs: Iterable[Output]) -> None:
        sys.stdout.write('{\n  "lines": [')
        for output in whole_lines(outputs):
            if isinstance(output, Text):
                self._write_lines(output)
            else:
                self._add_note(output.section, describe(self._address, output))

    def _add_note(self, section: Section, message: str) -> None:
        self._notes.append(
            {"stage": section.stage, "attempt": section.attempt, "member": section.member, "message": message}
        )
        sys.stderr.write(message + "\n")

    def close(self, more_keys: Mapping[str, Any]) -> None:
        rest = json.dumps({"notes": self._notes, **more_keys}, indent=2).removeprefix("{")
        sys.stdout.write(("\n  ]," if self._has_lines else "],") + rest + "\n")

    def _write_lines(self, output: Text) -> None:
        section, rank, stream = output.writer
        opening = (
            f'\n    {{\n      "stage": {section.stage},\n      "attempt": {section.attempt},\n      "rank": {rank},'
            f'\n      "stream": "{stream}",\n      "text": '
        )
        member = f',\n      "member": {json.dumps(section.member)}'
        closing = member + (',\n      "note": true' if output.note else "") + "\n    }"
        lines = split_lines(output.text)
        unfinished = None if output.text.endswith("\n") else lines.pop()
        entries = [opening + json.dumps(line) + closing for line in lines]
        if unfinished is not None:
            entries.append(opening + json.dumps(unfinished) + member + ',\n      "continues": true\n    }')
        sys.stdout.write(("," if self._has_lines else "") + ",".join(entries))
        self._has_lines = True
        sys.stdout.flush()


def describe(address: str, remark: NoOutput | Notice) -> str:
    if isinstance(remark, Notice):
        return remark.message
    section = remark.section
    subject = f"{address}/{section.member}" if section.member else address
    if section.stage_name or section.attempt > 1:
        subject += f", {_title(section._replace(member=None))},"
    return f"{subject} {remark.reason}."


def _title(section: Section) -> str:
    stage = section.stage_name and f"stage {section.stage_name}"
    return ", ".join(filter(None, (section.member, stage, f"attempt {section.attempt}")))


def _prefix(section: Section, rank: int | None = None) -> str:
    names = [section.member] if section.member else []
    if rank is not None and section.several_ranks:
        names.append(f"rank {rank}")
    return f"[{', '.join(names)}] " if names else ""
