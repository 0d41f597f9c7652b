"""Temporary files go with their process."""

import subprocess
import sys

import psutil
import pytest

from tests.support.service import eventually

OWNER = """
import sys, tempfile
from nodewise.workers.scratch import own_temporary_folder

with own_temporary_folder():
    print(tempfile.mkstemp()[1], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def owner(tmp_path, monkeypatch):
    def start():
        process = subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return process, tmp_path / process.stdout.readline().decode().strip()

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return start


def test_the_next_process_removes_what_was_abandoned_and_nothing_that_is_in_use(owner, tmp_path):
    (living, in_use), (killed, abandoned) = owner(), owner()
    with living, killed:
        (janitor,) = psutil.Process(killed.pid).children()
        janitor.kill(), killed.kill(), killed.wait()
        assert abandoned.exists()
        owner()[0].communicate()
        assert (in_use.exists(), abandoned.exists()) == (True, False)
        living.kill()
        eventually(lambda: not any(tmp_path.iterdir()))
