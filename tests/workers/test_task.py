"""The command and the worker end a check alike, whatever goes wrong in the child process."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nodewise.engine.errors import InputError, NodewiseError
from nodewise.engine.request import Request, Source
from nodewise.workers.child import Child
from nodewise.workers.task import Status, Task, run_task
from tests.support.command import nodewise
from tests.support.models import FAULTY_SUM, FAULTY_SUM_INPUT, TINY, TINY_INPUTS, parse, write_case
from tests.support.service import Service

# Python imports this as it starts. In the child, it runs the statement that a test has planted.
SITE = """
import errno, os, sys

def planted(event, arguments):
    if "nodewise.engine.check" not in sys.modules:
        return
    if event == "open" and str(arguments[0]).endswith("case.json"):
        exec(open(os.environ["FAULTS"] + "/reproducing").read())
    if event == "mmap.__new__":
        exec(open(os.environ["FAULTS"] + "/checking").read())

sys.addaudithook(planted)
"""
TINY_TASK = Task(Request(Source.local(TINY), (Source.local(TINY_INPUTS),)))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Plants a statement at a stage of the child's work, and runs one check here and one on a server."""
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text(SITE)
    case = write_case(folder, parse(FAULTY_SUM), x=FAULTY_SUM_INPUT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("FAULTS", str(folder))

        def plant(checking="", reproducing=""):
            (folder / "checking").write_text(checking)
            (folder / "reproducing").write_text(reproducing)

        def both_ways(*options, **faults):
            plant(**faults)
            return [nodewise("check", *case, *options, *where) for where in ([], ["--server", service.url])]

        plant()
        with Service(folder / "data") as service:
            yield both_ways


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise KeyError('planted')", "KeyError: 'planted'"), ("os.abort()", "SIGABRT")]
)
def test_a_reproduction_that_fails_does_not_cost_the_report(faulty, tmp_path, fault, cause):
    for done in faulty("--bundle", tmp_path / "bundle", reproducing=fault):
        assert (done.returncode, done.stdout[:4]) == (1, "FAIL")
        (remark,) = (line for line in done.stdout.splitlines() if "The reproductions are incomplete." in line)
        assert cause in remark


def test_a_folder_that_cannot_take_the_reproductions_does_not_cost_the_report(faulty, tmp_path):
    (tmp_path / "file").touch()
    for done in faulty("--bundle", tmp_path / "file/bundle"):
        assert (done.returncode, "incomplete. Cannot write" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise OSError(errno.EMFILE, 'Too many open files')", "nodewise itself failed"),
        ("raise OSError(errno.ENOSPC, 'No space left on device')", "No space left"),
        ("raise MemoryError", "not enough memory"),
        ("os._exit(7)", "exited with status 7"),
    ],
)
def test_a_failure_of_the_machine_is_no_verdict(faulty, fault, cause):
    here, there = faulty(checking=fault)
    assert (here.returncode, there.returncode, cause in here.stderr) == (3, 3, True)
    assert there.stderr.splitlines()[1:] == here.stderr.splitlines()


def test_the_child_knows_no_setting(faulty, monkeypatch):
    monkeypatch.setenv("NODEWISE_TOKEN", "sesame")
    runs = faulty(checking="raise KeyError([name for name in os.environ if name.startswith('NODEWISE_')])")
    assert ["KeyError: []" in done.stderr for done in runs] == [True, True]


def test_the_childs_traceback_is_printed_on_request(faulty, monkeypatch):
    monkeypatch.setenv("NODEWISE_TRACEBACK", "1")
    here, _ = faulty(checking="raise KeyError('planted')")
    assert (here.returncode, "in load_model" in here.stderr) == (3, True)


def test_a_place_that_cannot_be_written_is_a_wrong_call(faulty, tmp_path):
    (link := tmp_path / "r.json").symlink_to(tmp_path / "absent/r.json")
    assert [(done.returncode, "Cannot write" in done.stderr) for done in faulty("--json", link)] == [(2, True)] * 2


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")  # noqa: PTH110
def test_a_full_disk_is_no_wrong_call(faulty):
    assert [done.returncode for done in faulty("--json", "/dev/full")] == [3, 3]


def test_a_name_that_is_no_unicode_reaches_the_report(tmp_path):
    (model := tmp_path / os.fsdecode(b"caf\xe9.onnx")).write_bytes(TINY.read_bytes())
    assert nodewise("check", model, "--json", tmp_path / "r.json").returncode == 0
    assert json.loads((tmp_path / "r.json").read_text())["model"]["name"] == model.name


def children():
    living = (found for found in psutil.Process().children() if found.status() != psutil.STATUS_ZOMBIE)
    return [found.pid for found in living if "nodewise.workers.child_main" in found.cmdline()]


def test_one_child_takes_task_after_task_and_outlasts_wrong_input_and_the_thread_that_started_it():
    seen = []
    with Child() as child:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(child.warm_up).result()
        with pytest.raises(InputError, match="not an ONNX or CNTK model"):
            run_task(child, Task(Request(Source.local(TINY_INPUTS))))
        (first,) = children()
        assert run_task(child, TINY_TASK, seen.append).report.verdict == "pass"
        assert (children(), seen[-1]) == ([first], Status("checking", 6, 6))
    assert children() == []


def test_a_watch_that_raises_ends_the_child_and_the_next_task_gets_another():
    def impatient(status):
        raise NodewiseError("timeout", "Too slow.")

    with Child() as child:
        with pytest.raises(NodewiseError, match="Too slow"):
            run_task(child, TINY_TASK, impatient)
        assert (children(), run_task(child, TINY_TASK).report.verdict) == ([], "pass")
