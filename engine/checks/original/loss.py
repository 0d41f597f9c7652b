"""The regions of a quantised or half-precision model, ranked by the noise that each adds itself."""

import math
from dataclasses import dataclass

from nodewise.engine.ir.graph import Node
from nodewise.engine.ops.traits import is_product, operator_of
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.faults import working
from nodewise.engine.pairs.matching import Matching
from nodewise.engine.pairs.pair import Match
from nodewise.engine.pairs.thresholds import FEW_VALUES
from nodewise.engine.report.evidence import Diagnosis
from nodewise.engine.report.schema import SNR_LIMIT_DB
from nodewise.engine.report.wording import counted, title

RANKED = 5


@dataclass(frozen=True)
class Lossy:
    tensor: str  # Of the original.
    node: Node  # The one that the derived region is known by.
    noise: float  # Its power, as a share of the signal's.
    is_telling: bool  # It has enough values for that share to mean something.
    nodes: tuple[Node, ...]  # `node`, and the quantisers of its result.

    @property
    def snr_db(self) -> float:
        return -10 * math.log10(self.noise)


def _requantising_db(matching: Matching, name: str, match: Match) -> float:
    derived, device = matching.pair.derived, matching.pair.device
    before, after = derived.tensor(match.target), derived.tensor(match.read_as)
    if before is None or after is None:
        return SNR_LIMIT_DB
    # A quantiser whose range starts at 0 does the work of the Relu that follows, and that is no loss.
    rectified = all(node.op in ("Relu", "Clip", "ReLU") for node in matching.pair.wiring.readers.get(name, ()))
    right = device.xp.maximum(before.data, 0) if rectified and after.data.min() >= 0 else before.data
    return snr_db(device, after.data, right)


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
            noise, size = sum(10 ** (-part / 10) for part in parts), math.prod(derived.shape(match.target) or ())
            losses.append(Lossy(name, main, noise, size >= FEW_VALUES, tuple(dict.fromkeys([*quantisers, main]))))
    return sorted(losses, key=lambda loss: loss.noise, reverse=True)


def loss_note(losses: list[Lossy]) -> list[Diagnosis]:
    total, largest = sum(loss.noise for loss in losses), losses[:RANKED]
    shares = [f"{title(x.node)} at {x.snr_db:.1f} dB ({x.noise / total:.0%})" for x in largest]
    headline = f"{counted(len(losses), 'region gives', 'regions give')} up precision on purpose"
    explanation = f"By the noise that each adds to its own result, the largest losses are: {'; '.join(shares)}."
    nodes = tuple(dict.fromkeys(loss.node.name for loss in largest))
    return [Diagnosis("quantization", "note", nodes, headline, explanation, cause="loss")] if losses else []
