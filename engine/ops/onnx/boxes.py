"""Non-maximum suppression."""

from collections.abc import Sequence

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.registry import Latitude, Result, op


def _corners(xp: ArrayModule, boxes: Array, centred: int) -> tuple[Array, Array]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        return first - second / 2, first + second / 2
    return xp.minimum(first, second), xp.maximum(first, second)


def _area(sides: Array) -> Array:
    return sides[..., 0] * sides[..., 1]


def _select(xp: ArrayModule, corners: Sequence[Array], order: Array, alive: Array, limit: int, overlap: Array) -> Array:
    """Take the first box that is left in `order` and drop those that overlap it, in all batches and classes at once."""
    batch, label = xp.arange(order.shape[0])[:, None], xp.arange(order.shape[1])
    alive = xp.take_along_axis(alive, order, 2)
    low, high = (corner[batch[..., None], order] for corner in corners)
    areas, taken = _area(high - low), xp.zeros_like(alive)
    for _ in range(limit):
        if not alive.any():
            break
        best = batch, label, alive.argmax(axis=2)
        taken[best] = taken[best] | alive[best]
        alive[best] = False
        sides = xp.minimum(high, high[best][:, :, None]) - xp.maximum(low, low[best][:, :, None])
        shared = _area(xp.maximum(sides, 0))
        alive = alive & ~(shared / (areas + areas[best][..., None] - shared) > overlap)
    batches, labels, places = xp.nonzero(taken)
    return xp.stack([batches, labels, order[batches, labels, places]], axis=1).astype(xp.int64)


@op("NonMaxSuppression", since=10, widen=False)
def non_max_suppression(
    xp: ArrayModule,
    boxes: Array,
    scores: Array,
    limit: Array | None = None,
    overlap: Array | None = None,
    least: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Result:
    # An overlap that equals the threshold in float32 is kept, so the comparison is made in that type.
    corners = _corners(xp, boxes.astype(xp.float32), center_point_box)
    threshold = 0.0 if overlap is None else overlap.astype(xp.float32).reshape(())
    alive = xp.ones(scores.shape, dtype=bool) if least is None else scores > least.reshape(())
    most = alive.sum(axis=2).max().item() if alive.size else 0

    def select(precedence: Array) -> Array:
        """Equal scores are taken in the order of `precedence`."""
        first = xp.argsort(precedence, axis=2, kind="stable")
        ranks = xp.argsort(xp.take_along_axis(xp.where(alive, -scores, xp.nan), first, 2), axis=2, kind="stable")
        order = xp.take_along_axis(first, ranks, 2)[..., :most]
        return _select(xp, corners, order, alive, 0 if limit is None else limit.item(), threshold)

    y = select(xp.zeros(scores.shape, dtype=xp.int64))

    def accept(outputs: Sequence[Array | None]) -> Array:
        (got,) = outputs
        assert got is not None
        precedence = xp.full(scores.shape, len(got))
        precedence[tuple(got[:, axis] % size for axis, size in enumerate(scores.shape))] = xp.arange(len(got))
        other = select(precedence)
        return other if other.shape == y.shape else y

    def latitude() -> Latitude:
        # Ties matter if breaking them the other way changes the choice.
        other = select(xp.broadcast_to(-xp.arange(scores.shape[2]), scores.shape))
        differs = other != y if other.shape == y.shape else xp.ones(y.shape, dtype=bool)
        return Latitude(differs, "The specification does not say which of two equal scores comes first.", accept=accept)

    return Result(y, latitude=latitude)
