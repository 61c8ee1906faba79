"""The files with which a node uploads to buckets, copies from them and mounts them, all by rclone."""

import posixpath
import shlex
from collections.abc import Callable
from typing import Any

from skyops.specs.model.buckets import PUBLIC
from skyops.specs.model.errors import Fatal
from skyops.specs.model.infra import Access, BucketMount, Launch, Run
from skyops.specs.model.value import digest
from skyops.templates import render

# Even a plain mount writes through a cache, without which rclone can neither append nor seek.
_MODES: dict[str, dict[str, Any]] = {
    "MOUNT": {"vfs_cache_mode": "writes", "vfs_cache_max_age": "1m", "dir_cache_time": "2s"},
    "MOUNT_CACHED": {"vfs_cache_mode": "full", "vfs_cache_max_size": "10G", "dir_cache_time": "10s"},
}
_PRESETS: dict[str, dict[str, Any]] = {
    "MODEL_CHECKPOINT": {"vfs_read_chunk_size": "256M", "vfs_read_ahead": "256M", "buffer_size": "64M"},
    "DATASET": {"vfs_read_chunk_size": "8M", "buffer_size": "1M", "transfers": 16},
}


def files(run: Run, launch: Launch, destination: Callable[[str], object], identity: str) -> dict[str, bytes]:
    """`destination` gives a path on the node as bash text."""
    bundles = sorted({upload.bundle for mount in run.buckets for upload in mount.uploads})
    entries = [
        {"path": destination(mount.path), "mount": mount, "flags": _flags(mount), **_reach(mount, launch)}
        | {"uploads": [(each, digest(each.source)[:16], posixpath.basename(each.source)) for each in mount.uploads]}
        for mount in run.buckets
    ]
    recovery = not run.resident and run.mark.attempt > 1
    texts = {"buckets.sh": render("node/buckets.sh", entries=entries, identity=identity, recovery=recovery, run=run)}
    if any(mount.mode != "COPY" for mount in run.buckets):
        texts["tend.sh"] = render("node/tend.sh")
    scripts = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    return scripts | {f"{bundle}.tar": launch.bundle(bundle) for bundle in bundles}


def _reach(mount: BucketMount, launch: Launch) -> dict[str, str]:
    scheme = mount.url.partition("://")[0]
    access = launch.access.get(scheme, Access())
    if not access.endpoint and scheme not in PUBLIC:
        raise Fatal(f"{mount.url} needs the store {scheme} under `infra.s3.stores`")
    region = mount.region or access.region
    return {"endpoint": access.endpoint or "", "region": region or "", "keys": scheme.upper().replace("-", "_")}


def _flags(mount: BucketMount) -> str:
    kind, _, access = (mount.preset or "").rpartition("_")
    options = (
        {"vfs_write_back": "1s", "read_only": access == "RO"} | _MODES.get(mount.mode, {}) | _PRESETS.get(kind, {})
    )
    return shlex.join(
        f"--{key.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in (options | mount.options).items()
    )
