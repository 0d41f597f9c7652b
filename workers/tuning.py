"""Settings for a process that does nothing but checks. They change no result."""

import ctypes
import gc
import importlib
import mmap
import os
import platform
import threading

from nodewise.workers.processes import allow_many_open_files

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8
HEAP_BYTES = 768 << 20
LARGEST_FROM_HEAP = 32 << 20  # The most that glibc allows.
HEAP_BLOCK = LARGEST_FROM_HEAP // 2
MOST_TOUCHED = 288 << 20  # About what a virtual machine can supply until the trace begins.


def prepare_for_checks(needed_soon: int = 0) -> None:
    """To be called before NumPy is imported, and before any thread is started. `needed_soon` is in bytes of memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
        _keep_a_heap(libc)
        if cores > 1 and needed_soon >= HEAP_BLOCK:
            _touch_meanwhile(libc, min(needed_soon, MOST_TOUCHED))
    allow_many_open_files()  # Each segment of a large trace keeps one.
    # A check has two threads, and each multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(cores // 2, 1)))
    gc.disable()  # The imports make many objects, and no garbage.
    try:
        importlib.import_module("nodewise.engine.doctor.examination")
        gc.freeze()
    finally:
        gc.enable()


def _keep_a_heap(libc: ctypes.CDLL) -> None:
    """Take arrays from one heap of huge pages, and reuse it. Fresh small pages would cost a fifth of a check's time.

    The heap is only address space until it is used.
    """
    settings = {
        M_ARENA_MAX: 1,
        M_MMAP_THRESHOLD: LARGEST_FROM_HEAP,
        M_TRIM_THRESHOLD: HEAP_BYTES,
        M_TOP_PAD: HEAP_BYTES,
    }
    for setting, value in settings.items():
        libc.mallopt(setting, value)
    start = libc.sbrk(ctypes.c_ssize_t(0)) // mmap.PAGESIZE * mmap.PAGESIZE
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(HEAP_BLOCK))))  # This makes the heap grow.
    size = libc.sbrk(ctypes.c_ssize_t(0)) - start
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _touch_meanwhile(libc: ctypes.CDLL, size: int) -> None:
    """The first write to a page is slow, above all in a virtual machine. The imports leave a core free for that."""
    blocks = [ctypes.c_void_p(libc.malloc(ctypes.c_size_t(HEAP_BLOCK))) for _ in range(size // HEAP_BLOCK)]

    def touch() -> None:
        for block in filter(None, blocks):
            ctypes.memset(block, 0, HEAP_BLOCK)
            libc.free(block)

    threading.Thread(target=touch, daemon=True).start()
