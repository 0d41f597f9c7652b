"""Running cases in several processes, past failures and deaths."""

import faulthandler
import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

CASE_SECONDS = 150
FORK = multiprocessing.get_context("fork")  # The parent has the cases in memory, and has not touched CUDA.


def _work(cases, line, is_sound):
    while True:
        name, began = line.recv(), time.monotonic()
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        try:
            result = cases[name]()
        except (Exception, SystemExit):
            result = {"failure": traceback.format_exc()[-2500:]}
        faulthandler.cancel_dump_traceback_later()
        # After an illegal access, every later CUDA call of the process fails.
        goes_on = not result.get("failure") or is_sound()
        line.send(({"case": name, "seconds": round(time.monotonic() - began, 2), **result}, goes_on))


def results(cases, jobs, seconds, is_sound):
    """One for each case. A case that there was no time for has failed."""
    waiting, busy, deadline = list(reversed(cases)), {}, time.monotonic() + seconds

    def give(line=None, process=None):
        if line is None:
            line, theirs = FORK.Pipe()
            (process := FORK.Process(target=_work, args=(cases, theirs, is_sound))).start()
            theirs.close()
        busy[line] = process, waiting.pop()
        line.send(busy[line][1])

    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < jobs:
                give()
            for line in wait(list(busy), deadline - time.monotonic()):
                process, name = busy.pop(line)
                try:
                    result, goes_on = line.recv()
                except EOFError:
                    process.join()
                    result, goes_on = {"case": name, "failure": f"The process ended with {process.exitcode}."}, False
                if goes_on and waiting:
                    give(line, process)
                else:
                    process.kill()
                yield result
    finally:
        for process, _ in busy.values():
            process.kill()
    yield from ({"case": name, "failure": "It had not ended in time."} for _, name in busy.values())
    yield from ({"case": name, "failure": "There was no time for it."} for name in waiting)
