"""Reads bundles. A bundle is a tar file whose one top-level member, `content`, is a file or a folder."""

import hashlib
import io
import tarfile

TOP = "content"


def file_checksums(bundle: bytes) -> dict[str, str]:
    """A checksum of each file and link, by its path below the top. The path is empty if the bundle is one file.

    The checksum also changes when a file becomes executable, or a link.
    """
    checksums = {}
    with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
        for member in archive:
            if member.issym():
                description = f"link {member.linkname}".encode(errors="surrogateescape")
                checksum = hashlib.sha256(description)
            elif file := archive.extractfile(member):
                checksum = hashlib.sha256(b"program " if member.mode & 0o100 else b"file ")
                checksum.update(file.read())
            else:
                continue
            checksums[path_below_top(member)] = checksum.hexdigest()[:32]
    return checksums


def path_below_top(member: tarfile.TarInfo) -> str:
    return member.name.removeprefix(TOP).removeprefix("/")
