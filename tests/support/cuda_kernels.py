"""The arithmetic of the CUDA provider's kernels, imitated in NumPy. Each step rounds in the kernel's own type."""

import functools

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

HALF, SINGLE = np.float16, np.float32
# The side of a tile of outputs and the points, by the kernel's side. Infinity is the last point of each.
WINOGRAD = {3: (4, [0, 1, -1, 2, -2]), 5: (9, [0, 1, -1, 2, -2, 1 / 2, -1 / 2, 3, -3, 1 / 3, -1 / 3, 3 / 2])}


def in_turn(terms):
    return functools.reduce(np.add, terms)


def _padded(x, side, more=(0, 0)):
    return np.pad(x.astype(SINGLE), [(0, 0), (0, 0), *((side // 2, side // 2 + extra) for extra in more)])


def direct(x, w):
    """Like the next two, it keeps the size of the image and gives float32."""
    patches = sliding_window_view(_padded(x, w.shape[2]), w.shape[2:], (2, 3))
    return np.einsum("nchwij,mcij->nmhw", patches, w.astype(SINGLE), optimize=True)


def winograd(x, w):
    side = w.shape[2]
    tile, points = WINOGRAD[side]
    span = tile + side - 1

    def values(terms):
        return np.vstack([np.vander(np.float64(points), terms, increasing=True), np.eye(terms)[-1]])

    a, g, b = (m.astype(SINGLE) for m in (values(tile).T, values(side), np.linalg.inv(values(span)).T))
    cells = _padded(x, side, [-size % tile for size in x.shape[2:]])
    tiles = b @ sliding_window_view(cells, (span, span), (2, 3))[:, :, ::tile, ::tile] @ b.T
    filters = g @ w.astype(SINGLE) @ g.T
    y = a @ in_turn(tiles[:, None, c] * filters[:, c, None, None] for c in range(x.shape[1])) @ a.T
    return y.swapaxes(3, 4).reshape(*y.shape[:2], y.shape[2] * tile, -1)[..., : x.shape[2], : x.shape[3]]


def fourier(x, w):
    cells = _padded(x, w.shape[2])
    plane = [1 << (size - 1).bit_length() for size in cells.shape[2:]]
    spectra, filters = scipy.fft.rfft2(cells, plane), scipy.fft.rfft2(w.astype(SINGLE), plane).conj()
    y = scipy.fft.irfft2(in_turn(spectra[:, None, c] * filters[:, c] for c in range(x.shape[1])), plane)
    assert y.dtype == SINGLE
    return y[..., : x.shape[2], : x.shape[3]]


def conv(method, x, w, b):
    """The bias is added by a second kernel."""
    return method(x, w).astype(x.dtype) + b[:, None, None]


def split_matmul(a, b, parts):
    pairs = zip(np.array_split(a.astype(SINGLE), parts, -1), np.array_split(b.astype(SINGLE), parts, -2), strict=True)
    return in_turn((left @ right).astype(HALF) for left, right in pairs)


def gemm(a, b, c, alpha, beta):
    alpha, beta = SINGLE(HALF(alpha)), SINGLE(HALF(beta))
    return (alpha * (a.astype(SINGLE) @ b.astype(SINGLE)) + beta * c).astype(HALF)


def sum_of_rows(x):
    """For 32 columns or more. The blocks take 16 rows at a time, in turn."""
    blocks = x.reshape(4, len(x) // 64, 16, -1).sum(axis=(0, 2), dtype=SINGLE)
    return in_turn(blocks.astype(HALF))


def sum_of_squares(x):
    return (x * x).sum(axis=-1, dtype=SINGLE).astype(x.dtype)


def softmax_in_half(x):
    """The kernel for rows of more than 1,024."""
    powers = np.exp((x - x.max(axis=-1, keepdims=True)).astype(SINGLE))
    return (powers.astype(HALF) * (1 / powers.sum(axis=-1, keepdims=True))).astype(HALF)


def log_softmax(x):
    peak = x.max(axis=-1, keepdims=True)
    return x - (peak + np.log(np.exp(x - peak).sum(axis=-1, keepdims=True)))


def instance_norm(x, scale, bias):
    wide, count = x.astype(SINGLE), x.shape[2]
    mean, variance = wide.mean(axis=2, keepdims=True), wide.var(axis=2, keepdims=True, ddof=1)
    root = np.sqrt(variance.astype(HALF) * HALF((count - 1) / count) + HALF(1e-5))
    return scale[:, None] * (x - mean.astype(HALF)) / root + bias[:, None]


def skip_layer_norm(x, skip, gamma):
    total = x + skip
    shares = total * SINGLE(1 / x.shape[-1])
    mean, squares = shares.sum(axis=-1, keepdims=True), (shares * total).sum(axis=-1, keepdims=True)
    return gamma * (total - mean) / np.sqrt(squares - mean * mean + SINGLE(1e-12))


def bilinear(x, factor):
    """With asymmetric coordinates."""
    taps = []
    for size in x.shape[2:]:
        points = np.minimum(np.arange(size * factor, dtype=SINGLE) / SINGLE(factor), size - 1)
        cells, beyond = points.astype(int), points % 1
        taps.append([(cells, 1 - beyond), (np.minimum(cells + 1, size - 1), beyond)])
    return in_turn(
        x[:, :, rows[:, None], columns] * np.outer(down, across).astype(HALF)
        for rows, down in taps[0]
        for columns, across in taps[1]
    )


def sigmoid(x):
    part = 1 / (1 + np.exp(-abs(x)))
    return np.where(x > 0, part, 1 - part)


def lstm(x, w, r):
    """All in half, with the sums rounded after each step of a tensor core."""
    h = c = np.zeros((x.shape[1], r.shape[2]), HALF)
    outputs = []
    for step in x:
        sums = split_matmul(step, w[0].T, w.shape[2] // 16) + split_matmul(h, r[0].T, r.shape[2] // 16)
        admit, show, keep, fresh = np.split(sums, 4, axis=1)
        c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(fresh)
        outputs.append(h := sigmoid(show) * np.tanh(c))
    return np.stack(outputs)[:, None]


def attention(q, k, v):
    """The fused kernels that keep their sums in half."""
    scores = split_matmul(q, k.swapaxes(-1, -2), q.shape[-1] // 16).astype(SINGLE) * SINGLE(q.shape[-1] ** -0.5)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return split_matmul((powers / powers.sum(axis=-1, keepdims=True)).astype(HALF), v, v.shape[-2] // 16)
