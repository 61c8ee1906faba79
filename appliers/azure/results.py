"""What VMs report, as blobs under a prefix of a container."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import IO, Any

from skyops.appliers.azure.storage import translated


@dataclass(frozen=True)
class Results:
    container: Any
    prefix: str

    def put(self, key: str, file: IO[bytes]) -> None:
        with translated():
            self.container.upload_blob(f"{self.prefix}/{key}", file, overwrite=True)

    def get(self, key: str, offset: int = 0, most: int = -1) -> bytes | None:
        with translated("BlobNotFound", "InvalidRange") as met:
            piece = self.container.download_blob(f"{self.prefix}/{key}", offset, most if most > 0 else None)
            return bytes(piece.readall())
        return b"" if "InvalidRange" in met else None

    def keys(self, folder: str) -> dict[str, float]:
        with translated():
            blobs = self.container.list_blobs(f"{self.prefix}/{folder}/")
            return {each.name.removeprefix(f"{self.prefix}/"): each.last_modified.timestamp() for each in blobs}

    def sizes(self, folder: str) -> dict[str, int]:
        with translated():
            blobs = self.container.list_blobs(f"{self.prefix}/{folder}/")
            return {blob.name.removeprefix(f"{self.prefix}/"): blob.size for blob in blobs}

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            with translated("BlobNotFound"):
                self.container.delete_blob(f"{self.prefix}/{key}")
