"""Runs the text of a CUDA kernel on the host, compiled as C++.

Quickly, a warp has one thread and a block one warp. Faithfully, a launch's own threads run, and meet at barriers.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

PRELUDE = """
#include <math.h>
#include <pthread.h>
#include <string.h>
#define __device__
#define __global__
#define __shared__ static
struct Axis { unsigned x; };
static thread_local Axis threadIdx;
static Axis blockIdx, blockDim, gridDim;
static int warpSize;
static pthread_barrier_t block_barrier, warp_barriers[32];
static double lanes[1024];
static void (*launched)();

static double __longlong_as_double(long long bits) { double value; memcpy(&value, &bits, 8); return value; }
static void __syncthreads() { if (blockDim.x > 1) pthread_barrier_wait(&block_barrier); }
static double __shfl_down_sync(unsigned, double value, int reach) {
    const unsigned own = threadIdx.x;
    lanes[own] = value;
    pthread_barrier_wait(&warp_barriers[own / warpSize]);
    if (own % warpSize + reach < warpSize) value = lanes[own + reach];
    pthread_barrier_wait(&warp_barriers[own / warpSize]);
    return value;
}
static void* as_thread(void* number) { threadIdx.x = (unsigned long)number; launched(); return 0; }

extern "C" void launch(unsigned blocks, unsigned threads, void (*kernel)()) {
    gridDim.x = blocks, blockDim.x = threads, warpSize = threads > 1 ? 32 : 1, launched = kernel;
    pthread_barrier_init(&block_barrier, 0, threads);
    for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, 0, warpSize);
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        pthread_t others[1024];
        for (unsigned long n = 1; n < threads; ++n) pthread_create(&others[n], 0, as_thread, (void*)n);
        as_thread(0);
        for (unsigned n = 1; n < threads; ++n) pthread_join(others[n], 0);
    }
}
"""


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        command = ["g++", "-O1", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=PRELUDE + source, text=True, check=True)
        return ctypes.CDLL(str(path))


def _argument(value):
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous, "a kernel is given only the address of an array"
        return ctypes.c_void_p(value.ctypes.data)
    return {np.int64: ctypes.c_longlong, np.float64: ctypes.c_double}[type(value)](value)


def launch(source, name, grid, block, arguments, faithfully=False):
    library, given = _library(source), list(map(_argument, arguments))
    kernel = getattr(library, name)
    kernel.restype = None
    library.launch(grid[0], block[0] if faithfully else 1, ctypes.CFUNCTYPE(None)(lambda: kernel(*given)))
