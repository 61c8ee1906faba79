"""The released skyops, out of this clone's history. Tests start work with it that today's code must take over."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.rigs.project import ROOT, Done

COMMIT = "c720f78"
_SOURCE_FOLDERS = ("skyops", "appliers", "planners", "reconciler", "schemas", "specs", "templates")


class Release:
    """It runs on this interpreter, with today's dependencies and entry points. Use it as the fixture `release`."""

    def __init__(self, folder):
        self.folder = folder
        git = ("git", "-C", ROOT)
        if subprocess.run([*git, "cat-file", "-e", f"{COMMIT}^{{commit}}"], capture_output=True).returncode:
            pytest.skip(f"this clone lacks the released commit {COMMIT}; `git fetch --unshallow` gets it")
        archive = subprocess.run([*git, "archive", COMMIT, *_SOURCE_FOLDERS], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(folder)
        show_origin = [sys.executable, "-P", "-c", "import skyops.appliers as package; print(package.__file__)"]
        origin = subprocess.run(show_origin, env=self.environment(), capture_output=True, text=True, check=True).stdout
        assert origin.startswith(str(folder)), f"today's code hides the release: {origin}"

    def environment(self):
        search_path = [str(self.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}

    def run(self, project, *words, code=0):
        """Like `Project.run`, but as a process of the release."""
        child = project.spawn(*words, env=self.environment())
        out, err = child.communicate()
        assert code in (None, child.returncode), f"exit {child.returncode}\n{out}\n{err}"
        return Done(child.returncode, out, err)
