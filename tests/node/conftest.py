import os
from contextlib import closing

import pytest

from tests.rigs.node import Bash, busybox_path


@pytest.fixture
def bash(tmp_path):
    (home := tmp_path / "home").mkdir()
    with closing(Bash(home, os.defpath)) as made:
        yield made


@pytest.fixture(params=["gnu", "busybox"])
def any_bash(request, bash, tmp_path):
    """The same, once with each family of tools."""
    if request.param == "busybox":
        bash.env["PATH"] = busybox_path(tmp_path / "busybox")
    return bash
