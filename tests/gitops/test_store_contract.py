"""What every state store does: a bare repository by path, Gitea, MinIO, a fake of GCS, and local files."""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from skyops.reconciler.workspace import Workspace

SLOW = [pytest.param(each, marks=pytest.mark.slow) for each in ("gitea", "minio", "gcs")]
pytestmark = pytest.mark.parametrize("state", ["local", "bare", *SLOW], indirect=True)


@pytest.fixture
def opened(project, state):
    return lambda environment=None: Workspace(project.folder, environment).store


def test_an_empty_store_reads_as_empty_and_reading_creates_nothing(opened, project):
    store = opened()
    assert (store.read(), store.get("logs/a"), store.keys("logs")) == ((None, None), None, {})
    assert not (project.folder / ".skyops").exists()
    assert "skyops" not in project.git("ls-remote", "origin")


def test_a_swap_needs_the_version_that_is_stored(opened):
    mine, theirs = opened(), opened()
    first = mine.swap(b"1", None)
    assert theirs.swap(b"other", None) is None
    assert theirs.read() == (b"1", first)
    second = theirs.swap(b"2", first)
    assert mine.swap(b"stale", first) is None
    assert mine.read() == (b"2", second)


@pytest.mark.slow
def test_racing_writers_lose_no_write(opened):
    def add(name):
        store = opened()
        for _ in range(2):
            while not store.swap(((found := store.read())[0] or b"") + name, found[1]):
                time.sleep(random.random() / 20)

    names = [b"a", b"b", b"c"]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(add, names))
    assert sorted(opened().read()[0]) == sorted(b"".join(names) * 2)


@pytest.mark.parametrize("size", [0, 100, 200_000])
def test_a_blob_is_read_whole_or_in_part_listed_and_deleted(opened, project, size):
    data, store = random.Random(size).randbytes(size), opened()
    for key in ("logs/a.0.log", "logs-of-others/b", "bundles/c"):
        store.put(key, io.BytesIO(data))
    store = opened()
    assert (store.get("logs/a.0.log"), store.get("logs/a.0.log", 40, 30)) == (data, data[40:70])
    assert store.get("logs/a.0.log", size, 30) == b""
    assert (store.size("logs/a.0.log"), store.size("logs/never")) == (size, None)
    assert store.keys("logs") == {"logs/a.0.log": pytest.approx(time.time(), abs=600)}
    store.delete(["logs/a.0.log", "logs/never"])
    assert (opened().get("logs/a.0.log"), list(opened().keys("bundles"))) == (None, ["bundles/c"])


def test_several_blobs_are_written_in_one_call(opened):
    blobs = {"logs/small": b"text", "logs/large": random.Random(1).randbytes(100_000)}
    opened().put_all(blobs)
    assert {key: opened().get(key) for key in blobs} == blobs


def test_blobs_that_are_written_together_are_all_kept(opened):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: opened().put(f"events/{n}", io.BytesIO(b"x")), range(7)))
    assert sorted(opened().keys("events")) == [f"events/{n}" for n in range(7)]


def test_each_environment_has_its_own(opened, project, state):
    project.configure(f"state: {state}\nenvironments: {{a: {{}}, b: {{}}}}")
    opened("a").swap(b"1", None)
    opened("a").put("logs/x", io.BytesIO(b"1"))
    assert (opened("b").read(), opened("b").keys("logs")) == ((None, None), {})
