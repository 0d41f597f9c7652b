"""The bounds for the CUDA provider, held both ways against imitations of its kernels. No GPU takes part."""

from functools import partial

import numpy as np
import pytest

from nodewise.engine.arrays.device import CPU
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.compare.profile import profile_of
from nodewise.engine.ir.graph import Node
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER, CUDA_PROVIDER
from nodewise.engine.runtimes.trace import Trace
from tests.support import cuda_kernels as cuda
from tests.support.cuda_kernels import HALF, SINGLE
from tests.support.models import noise
from tests.support.planting import check_both_ways


def offset(*shape, dtype):
    return (noise(*shape) + 30).astype(dtype)


def patchy(*shape, dtype):
    """Silence beside faint and loud stretches."""
    loudness = np.repeat([0, 30, 0.01, 1, 0], -(-shape[-1] // 5))[: shape[-1]]
    return (abs(noise(*shape)) * loudness).astype(dtype)


DATA = (noise, offset, patchy)


def weights(*shape, dtype, seed=1):
    return (noise(*shape, seed=seed) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


def convolution(data, method, dtype=SINGLE, side=3, shaped=lambda w: w):
    x, w = data(1, 16, 18, 27, dtype=dtype), shaped(weights(6, 16, side, side, dtype=dtype))
    # In half, the bias cancels the mean, as a folded normalisation's does.
    b = -cuda.direct(x, w).mean(axis=(0, 2, 3)).astype(HALF) if dtype == HALF else noise(6, seed=2) / 100
    return "Conv", [x, w, b], cuda.conv(method, x, w, b), {"pads": [side // 2] * 4}


def transposed(data, method, dtype=SINGLE):
    _, (x, w, b), y, attributes = convolution(data, method, dtype)
    return "ConvTranspose", [x, w.swapaxes(0, 1)[..., ::-1, ::-1], b], y, attributes


def channels_last(data):
    _, (x, w, b), y, attributes = convolution(data, cuda.winograd)
    return "com.ms.internal.nhwc.Conv", [np.moveaxis(x, 1, -1), w, b], np.moveaxis(y, 1, -1), attributes


def matmul(data, shaped=lambda w: w):
    a, b = data(16, 1024, dtype=HALF), shaped(weights(32, 1024, dtype=HALF).T)
    return "MatMul", [a, b], cuda.split_matmul(a, b, 64), {}


def gemm(data):
    a, b = data(32, 10, dtype=HALF), weights(24, 10, dtype=HALF).T
    c = (a @ b).mean(axis=0)
    return "Gemm", [a, b, c], cuda.gemm(a, b, c, 0.7, -0.6), {"alpha": 0.7, "beta": -0.6}


def rows(data):
    x = data(32, 2048, dtype=HALF).T
    return "ReduceSum", [x, np.int64([0])], cuda.sum_of_rows(x), {"keepdims": 0}


def softmax(data):
    x = data(4, 2000, dtype=HALF)
    return "Softmax", [x], cuda.softmax_in_half(x), {}


def log_softmax(data):
    x = data(64, 10, dtype=SINGLE) * 10
    return "LogSoftmax", [x], cuda.log_softmax(x), {}


def sigmoid(data):
    x = data(500, dtype=HALF) / 8 - 2
    return "Sigmoid", [x], cuda.sigmoid(x), {}


def instance_norm(data):
    inputs = [data(2, 8, 100, dtype=HALF), noise(8, seed=1, dtype=HALF), noise(8, seed=2, dtype=HALF)]
    return "InstanceNormalization", inputs, cuda.instance_norm(*inputs), {}


def skip_layer_norm(data):
    inputs = [data(1, 64, 16, dtype=SINGLE), noise(1, 64, 16, seed=1) / 4, 1 + noise(16, seed=2) / 4]
    return "com.microsoft.SkipLayerNormalization", inputs, cuda.skip_layer_norm(*inputs), {}


def resize(data):
    x, how = data(1, 2, 10, 10, dtype=HALF), {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    return "Resize", [x, None, SINGLE([1, 1, 3, 3])], cuda.bilinear(x, 3), how


def lstm(data):
    x, w, r = data(4, 4, 512, dtype=HALF) / 16, weights(128, 512, dtype=HALF), weights(128, 32, dtype=HALF, seed=2)
    return "LSTM", [x, w[None], r[None]], cuda.lstm(x, w[None], r[None]), {"hidden_size": 32}


def attention(data):
    q, k, v = (
        noise(1, 1, 8, 64, seed=1, dtype=HALF),
        noise(1, 1, 256, 64, seed=2, dtype=HALF),
        data(256, 64, dtype=HALF),
    )
    return "Attention", [q, k, v[None, None]], cuda.attention(q, k, v), {}


def in_a_corner(w):
    return w * (np.arange(w[0, 0].size) == w[0, 0].size - 1).reshape(w.shape[2:])


# Each of these misses the CPU's bound on some of the data.
WIDER = {
    "bias after rounding": partial(convolution, method=cuda.direct, dtype=HALF),
    "winograd": partial(convolution, method=cuda.winograd),
    "winograd, one sign": partial(convolution, method=cuda.winograd, shaped=abs),
    "winograd, one corner": partial(convolution, method=cuda.winograd, shaped=in_a_corner),
    "winograd, transposed": partial(transposed, method=cuda.winograd),
    "winograd, channels last": channels_last,
    "fourier": partial(convolution, method=cuda.fourier, side=7),
    "fourier, one sign": partial(convolution, method=cuda.fourier, side=7, shaped=abs),
    "fourier, transposed": partial(transposed, method=cuda.fourier),
    "split sum": matmul,
    "split sum, one sign": partial(matmul, shaped=abs),
    **{case.__name__: case for case in (gemm, rows, log_softmax, instance_norm, skip_layer_norm, resize)},
    "lstm": lstm,
}
# The CPU's bounds have room for these.
AS_ON_THE_CPU = {"softmax": softmax, "sigmoid": sigmoid, "attention": attention}


def traced(op, inputs, y, attributes, provider=CUDA_PROVIDER, device=CPU):
    domain, _, name = op.rpartition(".")
    names = tuple("" if x is None else f"x{index}" for index, x in enumerate(inputs))
    arrays = {key: np.ascontiguousarray(x) for key, x in zip((*names, "y"), (*inputs, y), strict=True) if key}
    node = Node("node", name, names, ("y",), attributes, domain, 1 if domain == "com.microsoft" else 23)
    return node, Trace(device, arrays, {"node": provider})


def status(*case, **where):
    return check_both_ways(*traced(*case, **where)).status


def planted(y, share):
    wrong = y.copy()
    wrong.flat[y.size // 3] += share * abs(y).max()
    return wrong


@pytest.mark.parametrize("name", [*WIDER, *AS_ON_THE_CPU])
def test_an_imitated_kernel_passes_on_cuda_and_a_planted_error_does_not(name):
    on_the_cpu = set()
    for data in DATA:
        op, inputs, y, attributes = (WIDER | AS_ON_THE_CPU)[name](data)
        assert y.dtype == inputs[0].dtype
        assert status(op, inputs, y, attributes) == "ok", data
        assert status(op, inputs, planted(y, 5e-2 if y.dtype == HALF else 1e-3), attributes) == "wrong", data
        on_the_cpu.add(status(op, inputs, y, attributes, provider=CPU_PROVIDER))
    assert ("wrong" in on_the_cpu) == (name in WIDER)


def test_the_wider_bounds_run_on_cupy(cupy_device):
    for name, case in WIDER.items():
        op, inputs, y, attributes = case(patchy)
        wrong = planted(y, 5e-2 if y.dtype == HALF else 1e-3)
        assert check_node(*traced(op, inputs, wrong, attributes, device=cupy_device)).status == "wrong", name


@pytest.mark.parametrize("data", DATA)
def test_a_kernel_that_may_lose_half_its_digits_is_never_called_right_if_it_does(data):
    op, inputs, y, attributes = convolution(data, cuda.winograd, side=5)
    assert status(op, inputs, y, attributes) != "wrong"
    assert status(op, inputs, planted(y, 2e-3), attributes) == "unchecked"
    assert status(op, inputs, np.roll(y, 1, axis=1), attributes) == "wrong"


def test_squares_may_underflow_in_half():
    inputs = [noise(4, 4000, dtype=HALF) * HALF(1e-4), np.int64([1])]
    y = cuda.sum_of_squares(inputs[0])[:, None]
    assert status("ReduceSumSquare", inputs, y, {}) == "unchecked"
    assert status("ReduceSumSquare", inputs, y, {}, provider=CPU_PROVIDER) == "wrong"
    assert status("ReduceSumSquare", inputs, y + HALF(1e-3), {}) == "wrong"


def test_a_convolution_with_a_stride_gets_no_room_for_a_transform():
    op, inputs, y, attributes = convolution(patchy, cuda.winograd)
    assert status(op, inputs, y[..., ::2, ::2], attributes | {"strides": [2, 2]}) == "wrong"


def test_a_sum_along_the_last_axis_gets_no_room_for_blocks_in_half():
    op, (x, _), y, attributes = rows(offset)
    assert status(op, [x.T, np.int64([1])], y, attributes) == "wrong"


def test_a_nan_in_the_input_does_not_excuse_the_rest_of_its_plane():
    op, (x, w, b), _, attributes = convolution(noise, cuda.direct)
    x[0, 0, 0, 0] = np.nan
    y = cuda.conv(cuda.direct, x, w, b)
    assert status(op, [x, w, b], y, attributes) == "ok"
    y[0, 0, 3, 3] += 0.01
    assert status(op, [x, w, b], y, attributes) == "wrong"


def test_the_profile_of_a_fault_shows_the_bound_that_it_was_held_to():
    op, inputs, y, attributes = convolution(patchy, cuda.winograd)
    node, trace = traced(op, inputs, planted(y, 1e-3), attributes)
    assert len(profile_of(node, trace, check_node(node, trace)).worst) == 1
