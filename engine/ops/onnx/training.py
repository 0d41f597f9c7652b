"""Classification losses, and the optimisers of ai.onnx.preview.training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from nodewise.engine.ir.precision import Precision
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import kernels
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, scaled
from nodewise.engine.ops.onnx.movement import in_range
from nodewise.engine.ops.registry import Latitude, Result, op

TRAINING = "ai.onnx.preview.training"


def _loss(
    xp: ArrayModule, scores: Result, labels: Array, weights: Array | None, ignored: int | None, reduction: str
) -> Result:
    """Minus each label's score, weighted and reduced. The scores may bring an error of their own."""
    counted = xp.ones(labels.shape, dtype=bool) if ignored is None else labels != ignored
    classes = in_range(xp, xp.where(counted, labels, 0), scores.value.shape[1])
    weight = xp.where(counted, 1.0 if weights is None else weights[classes], 0.0)

    def weighted(x: Array) -> Array:
        return xp.where(counted, xp.take_along_axis(x, classes[:, None], 1)[:, 0] * weight, 0.0)

    def error(p: Precision) -> Array:
        return ARITHMETIC * p.unit * abs(losses) + (0.0 if scores.bound is None else abs(weighted(scores.bound(p))))

    def inherited() -> list[Latitude]:
        found = [replace(free, where=weighted(free.where) != 0) for free in scores.latitudes()]
        return found if reduction == "none" else [replace(free, where=free.where.any()) for free in found]

    losses = -weighted(scores.value)
    if reduction == "none":
        return Result(losses, error, latitude=inherited)
    if reduction not in ("sum", "mean"):
        raise ValueError(f'there is no reduction "{reduction}"')
    divisor = weight.sum() if reduction == "mean" else xp.ones(())
    y = losses.sum() / divisor

    def bound(p: Precision) -> Array:
        # The losses are summed, and so are the weights that divide them. A count of labels is exact.
        terms = abs(losses).sum() + (abs(y) * abs(weight).sum() if weights is not None and reduction == "mean" else 0.0)
        total = error(p).sum() + losses.size * (p.sum_unit * terms + p.floor)
        return xp.where(terms < p.sum_largest, total / abs(divisor) + QUOTIENT * p.unit * abs(y), math.inf)

    return Result(
        y, bound, latitude=lambda: [Latitude(divisor == 0, "The mean of nothing is undefined."), *inherited()]
    )


@op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    xp: ArrayModule,
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Result:
    return _loss(xp, Result(x), labels, weights, ignore_index, reduction)


@op("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    xp: ArrayModule,
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Result, Result]:
    scores = kernels.log_softmax(xp, x, (1,))
    return _loss(xp, scores, labels, weights, ignore_index, reduction), scores


def _each_tensor(update: Callable[..., Sequence[Result]], tensors: Sequence[Array], kinds: int) -> list[Result]:
    """Inputs and outputs are listed by kind: all the weights, then all the gradients, and so on."""
    count, odd = divmod(len(tensors), kinds)
    if odd:
        raise ValueError(f"each optimised tensor needs {kinds} inputs")
    updated = [update(*tensors[index::count]) for index in range(count)]
    return [result for kind in zip(*updated, strict=True) for result in kind]


def _regularised(x: Array, gradient: Array, coefficient: float) -> tuple[Array, Array]:
    """The gradient with its penalty, and the size of the two terms, which may cancel."""
    return coefficient * x + gradient, abs(coefficient * x) + abs(gradient)


def _step(value: Array, size: Array) -> Result:
    return scaled(value, lambda: size, LIBRARY)  # A handful of operations, each rounding a term no larger than `size`.


@op("Momentum", domain=TRAINING)
def momentum(
    xp: ArrayModule,
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Result]:
    share = beta if count.item() > 0 else 1.0

    def update(x: Array, gradient: Array, v: Array) -> Sequence[Result]:
        g, g_size = _regularised(x, gradient, norm_coefficient)
        v, v_size = alpha * v + share * g, abs(alpha * v) + abs(share) * g_size
        move, size = (g + alpha * v, g_size + abs(alpha) * v_size) if mode == "nesterov" else (v, v_size)
        return _step(x - rate * move, abs(x) + abs(rate) * size), _step(v, v_size)

    return _each_tensor(update, tensors, 3)


@op("Adagrad", domain=TRAINING)
def adagrad(
    xp: ArrayModule,
    rate: Array,
    count: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Result]:
    rate = rate / (1 + count.item() * decay_factor)

    def update(x: Array, gradient: Array, h: Array) -> Sequence[Result]:
        g, g_size = _regularised(x, gradient, norm_coefficient)
        squares = h + g * g
        gain = rate / (xp.sqrt(squares) + epsilon)
        return _step(x - gain * g, abs(x) + abs(gain) * g_size), _step(squares, abs(h) + g_size**2)

    return _each_tensor(update, tensors, 3)


@op("Adam", domain=TRAINING)
def adam(
    xp: ArrayModule,
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Result]:
    steps, cancellation = count.item(), 1.0
    if steps > 0:
        rate = rate * math.sqrt(1 - beta**steps) / (1 - alpha**steps)
        cancellation = 1 / (1 - max(alpha, beta) ** steps)  # The powers are rounded before they are taken from 1.

    def update(x: Array, gradient: Array, v: Array, h: Array) -> Sequence[Result]:
        g, g_size = _regularised(x, gradient, norm_coefficient)
        v, v_size = alpha * v + (1 - alpha) * g, abs(alpha * v) + abs(1 - alpha) * g_size
        h, h_size = beta * h + (1 - beta) * g * g, abs(beta * h) + abs(1 - beta) * g_size**2
        gain = rate / (xp.sqrt(h) + epsilon)
        moved = (1 - norm_coefficient_post) * (x - gain * v)
        return _step(moved, abs(x) + abs(gain) * v_size * cancellation), _step(v, v_size), _step(h, h_size)

    return _each_tensor(update, tensors, 4)
