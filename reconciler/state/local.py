"""State in the project's `.skyops/` folder."""

import errno
import fcntl
import hashlib
import io
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

_DOCUMENT = "state.json"


class LocalStore:
    def __init__(self, project: Path, environment: str) -> None:
        self._folder = project / ".skyops" / environment
        self.location = str(self._folder / _DOCUMENT)

    def read(self) -> tuple[bytes | None, str | None]:
        data = self.get(_DOCUMENT)
        return data, None if data is None else _version(data)

    def swap(self, data: bytes, expected: str | None) -> str | None:
        with self.file("swap.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.read()[1] != expected:
                return None
            self.put(_DOCUMENT, io.BytesIO(data))
        return _version(data)

    def put(self, key: str, file: IO[bytes]) -> None:
        path, draft = self.file(key), self.file(f"drafts/{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as copy:
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)  # the new name must outlast a power cut too
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def put_all(self, blobs: Mapping[str, bytes]) -> None:
        require_room(self.file(_DOCUMENT).parent, sum(map(len, blobs.values())))
        for key, data in blobs.items():
            self.put(key, io.BytesIO(data))

    def get(self, key: str, offset: int = 0, most: int = -1) -> bytes | None:
        try:
            with (self._folder / key).open("rb") as file:
                file.seek(offset)
                return file.read(most)
        except FileNotFoundError:
            return None

    def size(self, key: str) -> int | None:
        try:
            return (self._folder / key).stat().st_size
        except FileNotFoundError:
            return None

    def keys(self, folder: str) -> dict[str, float]:
        found = {}
        for path in (self._folder / folder).glob("*"):
            with suppress(FileNotFoundError):  # pruned meanwhile
                found[f"{folder}/{path.name}"] = path.stat().st_mtime
        return found

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def file(self, key: str) -> Path:
        path, hider = self._folder / key, self._folder.parent / ".gitignore"
        if not hider.exists():
            hider.parent.mkdir(exist_ok=True)
            hider.write_text("*\n")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def require_room(folder: Path, size: int) -> None:
    """Refuse a write that would take over half of the free space, so that state can still be written after it."""
    if size > shutil.disk_usage(folder).free // 2:
        raise OSError(errno.ENOSPC, "Too little space is left on the disk", str(folder))


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
