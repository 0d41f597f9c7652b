"""The regions of a quantised or half-precision model, and the noise that each adds."""

import math
from dataclasses import dataclass

import numpy as np

from nodewise.engine.checks.original.roles import block_and_role, grouped
from nodewise.engine.compare.comparison import departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.interpret.perturb import finite
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.values import Array, Tensor
from nodewise.engine.ops.traits import is_product, operator_of
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.faults import working
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.pair import Match
from nodewise.engine.pairs.replay import numeric
from nodewise.engine.pairs.thresholds import FEW_VALUES, HUGE, MANY_VALUES
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.schema import SNR_LIMIT_DB, Drift, RegionLoss
from nodewise.engine.report.wording import counted, title

RANKED = 5
NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Lossy:
    tensor: str  # Of the original.
    node: Node  # The one that the derived region is known by.
    noise: float  # Its power, as a share of the signal's.
    is_telling: bool  # It has enough values for that share to mean something.
    nodes: tuple[Node, ...]  # `node`, and the quantisers of its result.
    region: tuple[Node, ...]
    effect: float | None = None  # The share of the outputs' noise that restoring it removes, if that was measured.

    @property
    def snr_db(self) -> float:
        return -10 * math.log10(self.noise)

    @property
    def gain_db(self) -> float | None:
        return None if self.effect is None else 10 * math.log10(1 / max(1 - self.effect, 1e-10))

    def as_reported(self) -> RegionLoss:
        nodes = list(dict.fromkeys(node.name for node in (*self.region, *self.nodes)))
        return RegionLoss(
            self.tensor, self.node.name, nodes, self.snr_db, self.gain_db, *block_and_role(self.nodes[::-1])
        )


def _is_rectified(matching: Matching, name: str) -> bool:
    """A quantiser whose range starts at 0 does the work of the Relu that follows, and that is no loss."""
    readers = matching.pair.wiring.readers.get(name, ())
    return bool(readers) and all(node.op in ("Relu", "Clip", "ReLU") for node in readers)


def _sides(matching: Matching, name: str) -> tuple[Array, Array]:
    """What the derived model goes on from, and what the original's region gives. A mask's depth does not count."""
    xp, tensors = matching.pair.device.xp, (matching.cut(name), matching.replay.value(name))
    got, want = (tensor.data.astype(np.float64) for tensor in tensors if tensor)
    if got.shape != want.shape:
        return want, want
    harmless = ~xp.isfinite(got) | ~xp.isfinite(want) | ((want <= -HUGE) & (got <= -HUGE / 2))
    return xp.where(harmless | ((want < 0) & (got <= 0) & _is_rectified(matching, name)), want, got), want


def distance_from(matching: Matching, name: str, right: Tensor) -> Drift | None:
    """That of a matched tensor from the original's own run. As in `_sides`, only what goes on from it counts."""
    got, xp = matching.cut(name), matching.pair.device.xp
    if not (got and numeric(got) and numeric(right)) or got.data.shape != right.data.shape or not got.data.size:
        return None
    values, want = matching.without_gaps(name, got.data, right.data), right.data
    if want.dtype.kind == "f":
        if matching.pair.lossy and _is_rectified(matching, name) and values.min() >= 0:
            want = xp.maximum(want, 0)
        if want.min() <= -HUGE:
            masked = (want <= -HUGE) & (values <= -HUGE / 2)
            values, want = xp.where(masked, 0, values), xp.where(masked, 0, want)
    found = departure(reducer_for(xp), values, want)()
    return found.drift if found else None


def finite_range(matching: Matching, name: str) -> tuple[float, float] | None:
    """That of the derived tensor, if a quantiser has made a number of an infinity in it."""
    xp, got, want = matching.pair.device.xp, matching.cut(name), matching.replay.value(name)
    if got and want and got.data.size and xp.isinf(want.data).any() and xp.isfinite(got.data).all():
        return got.data.min().item(), got.data.max().item()
    return None


def error_of(matching: Matching, name: str) -> Array:
    got, want = _sides(matching, name)
    with np.errstate(all="ignore"):
        return finite(matching.pair.device.xp, got - want)


def saturated_share(matching: Matching, loss: Lossy) -> float:
    """Of the values that lie well beyond the range that the region's result can take."""
    got, want = _sides(matching, loss.tensor)
    if got.size < MANY_VALUES or not math.isfinite(span := (got.max() - got.min()).item()):
        return 0.0
    beyond = (got == got.max()) & (want > got + span / 64) | (got == got.min()) & (want < got - span / 64)
    return float(beyond.mean().item()) if span else 0.0


def dominant(losses: list[Lossy]) -> Lossy | None:
    """The region that causes most of the outputs' noise."""
    return losses[0] if losses and (losses[0].effect or 0.0) > 0.5 else None


def _requantising_db(matching: Matching, name: str, match: Match) -> float:
    derived, device = matching.pair.derived, matching.pair.device
    before, after = derived.tensor(match.target), derived.tensor(match.read_as)
    if before is None or after is None:
        return SNR_LIMIT_DB
    right = (
        device.xp.maximum(before.data, 0) if _is_rectified(matching, name) and after.data.min() >= 0 else before.data
    )
    is_masked = (right <= -HUGE) & (after.data <= -HUGE / 2)  # Its size would drown all the rest.
    return snr_db(device, device.xp.where(is_masked, 0, after.data), device.xp.where(is_masked, 0, right))


def ranked_losses(matching: Matching) -> list[Lossy]:
    derived, losses = matching.pair.derived, []
    for name, match in matching.matches.items():
        if match.failure or not matching.is_cut(name) or (match.loss_db is None and not match.read_as):
            continue
        parts = (SNR_LIMIT_DB if match.loss_db is None else match.loss_db, _requantising_db(matching, name, match))
        end = match.target if match.target in derived.graph.producers else match.read_as
        region = working(derived.region(end, matching.boundary), derived.wiring)
        if region and -math.inf < min(parts) < SNR_LIMIT_DB:
            main = next(filter(is_product, region), region[-1])
            quantisers = [derived.graph.producers[codes] for codes in match.copies[1:]] or [
                node for node in region if operator_of(node) == "QuantizeLinear"
            ]
            noise, size = (
                sum(10 ** (-max(part, 0.0) / 10) for part in parts),
                math.prod(derived.shape(match.target) or ()),
            )
            nodes = tuple(dict.fromkeys([*quantisers, main]))
            losses.append(Lossy(name, main, noise, size >= FEW_VALUES, nodes, tuple(region)))
    return sorted(losses, key=lambda loss: loss.noise, reverse=True)


def loss_note(losses: list[Lossy], matching: Matching) -> list[Diagnosis]:
    total, headline = sum(loss.noise for loss in losses), counted(len(losses), "region gives", "regions give")
    headline += " up precision on purpose"
    if largest := [loss for loss in losses[:RANKED] if loss.effect]:
        gains = [f"{title(x.node)}, {x.gain_db:.1f} dB" for x in largest]
        explanation = f"Restoring one of them would gain the outputs about this much: {'; '.join(gains)}."
        if (share := saturated_share(matching, largest[0])) >= NOTABLE_SHARE:
            explanation += f" The first saturates: {share:.0%} of its values lie beyond its range."
    else:
        largest = losses[:RANKED]
        shares = [f"{title(x.node)} at {x.snr_db:.1f} dB ({x.noise / total:.0%})" for x in largest]
        explanation = f"By the noise that each adds to its own result, the largest losses are: {'; '.join(shares)}."
    weights = [(loss.effect or 0.0) if largest and largest[0].effect else loss.noise for loss in losses]
    explanation = grouped([block_and_role(loss.nodes[::-1]) for loss in losses], weights) + explanation
    nodes = tuple(dict.fromkeys(loss.node.name for loss in largest))
    return [Diagnosis("quantization", "note", nodes, headline, explanation, cause="loss")] if losses else []
