"""Calls in a child process, because onnxruntime's optimiser crashes on some valid models."""

import functools
import multiprocessing
import traceback


class Died(Exception):
    pass


def serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


@functools.cache
def child():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(theirs,), daemon=True).start()
    theirs.close()
    return ours


def isolated(function, *arguments):
    """The child is kept between calls, and does not run while its parent does."""
    child().send((function, arguments))
    try:
        result, error = child().recv()
    except EOFError:
        child.cache_clear()
        raise Died from None
    if error:
        raise RuntimeError(error)
    return result
