"""A local check and its child process."""

import contextlib
import json
import os
import platform
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.command import nodewise, started
from tests.support.models import TINY, TINY_INPUTS, parse, write_case
from tests.support.service import NODEWISE, PATIENCE_SECONDS, descendants, eventually

DIVIDES_BY_ZERO = '[fatal] y = Einsum <equation = "ij,kj->ik"> (n, n)'
ABORTS = "[fatal] y = Unique <axis = 0> (n)"


def fatal_case(folder, node):
    proto = parse(f"(float[3, 0] x) => (float[A, B] y) {{ [before] n = Neg (x)\n{node} }}")
    return write_case(folder, proto, x=np.zeros((3, 0), np.float32))


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        pytest.param(
            DIVIDES_BY_ZERO, "SIGFPE", marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="no trap")
        ),
        (ABORTS, "SIGABRT"),
    ],
)
def test_the_node_at_which_onnxruntime_kills_the_process_is_named(tmp_path, node, cause):
    files = ["--json", tmp_path / "r.json", "--bundle", tmp_path / "bundle"]
    done = nodewise("check", *fatal_case(tmp_path, node), "--device", "cpu", *files)
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (done.returncode, finding["kind"], finding["nodes"]) == (1, "crash", ["fatal"])
    assert cause in done.stdout


@pytest.fixture
def stuck(tmp_path):
    """A check whose child waits for ever, for a model that nobody writes into the pipe."""
    os.mkfifo(tmp_path / "model.onnx")
    (tmp_path / "tmp").mkdir()
    with started("check", tmp_path / "model.onnx", TMPDIR=str(tmp_path / "tmp")) as process:
        try:
            yield (
                process,
                eventually(lambda: [p for p, words in descendants(process.pid).items() if "model.onnx" in words])[0],
            )
        finally:
            process.kill()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_leaves_no_process_and_no_file(stuck, tmp_path, sent):
    process, child = stuck
    process.send_signal(sent)
    assert (process.wait(PATIENCE_SECONDS), is_gone(child)) == (128 + sent, True)
    assert ("Traceback" in process.stderr.read(), list((tmp_path / "tmp").iterdir())) == (False, [])


def test_neither_the_child_nor_a_file_outlives_a_command_that_is_killed_outright(stuck, tmp_path):
    process, child = stuck
    process.kill()
    assert eventually(lambda: is_gone(child) and not any((tmp_path / "tmp").iterdir()))


def test_a_child_that_is_killed_from_outside_is_not_put_down_to_onnxruntime(stuck):
    process, child = stuck
    os.kill(child, signal.SIGKILL)
    printed, complaint = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, printed) == (3, "")
    assert "was ended by SIGKILL, so there is no verdict" in complaint


def test_the_childs_own_children_end_with_it(tmp_path):
    with started("check", *fatal_case(tmp_path, ABORTS), "--device", "cpu") as process:
        family = eventually(lambda: (found := descendants(process.pid)) and len(found) > 3 and found)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGTERM
    assert eventually(lambda: all(map(is_gone, family)))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, opening /dev/stdin does not rewind the file")
def test_files_that_the_shell_opened_can_be_named():
    with TINY.open("rb") as model, TINY_INPUTS.open("rb") as inputs:
        command = [*NODEWISE, "check", "/dev/stdin", f"/dev/fd/{inputs.fileno()}"]
        done = subprocess.run(command, stdin=model, pass_fds=[inputs.fileno()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("wrong", [["--no-such-option"], ["--rtol", "-1"], ["--json", "."]])
def test_a_wrong_call_ends_the_child_that_was_started_for_it(tmp_path, wrong):
    done = nodewise("check", TINY, *wrong, TMPDIR=str(tmp_path))
    assert (done.returncode, "Traceback" in done.stderr, list(tmp_path.iterdir())) == (2, False, [])


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not():
    screen, terminal = pty.openpty()
    with started("check", TINY, TINY_INPUTS, stderr=terminal, TERM="xterm") as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", 0) as stream:  # Linux ends it with an error.
            while chunk := stream.read(4096):
                drawn += chunk
        printed = process.stdout.read()
    assert (b"Checking nodes" in drawn, b"100%" in drawn) == (True, True)
    logged = nodewise("check", TINY, TINY_INPUTS, FORCE_COLOR="1")
    assert (logged.stderr, logged.stdout, "\x1b" in printed) == ("", printed, False)
    assert printed.splitlines()[2].split()[:2] == ["output", "probabilities:"]


def test_a_reader_that_leaves_early_costs_neither_the_files_nor_the_status(tmp_path):
    with started("check", TINY, TINY_INPUTS, "--json", tmp_path / "r.json") as process:
        process.stdout.close()
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (0, "")
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "pass"
