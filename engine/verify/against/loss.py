"""Ranking the regions of a quantised or half-precision model by the noise that each adds itself."""

import math

from engine.report import SNR_LIMIT_DB, Finding
from engine.verify.pairs.agreement import snr_db
from engine.verify.pairs.derived import PRODUCTS
from engine.verify.pairs.faults import working
from engine.verify.pairs.matching import Match, Matching
from engine.verify.wording import title

RANKED = 5


def _requantising_db(matching: Matching, name: str, match: Match) -> float:
    derived, device = matching.pair.derived, matching.pair.device
    before, after = derived.tensor(match.target), derived.tensor(match.read_as)
    if before is None or after is None:
        return SNR_LIMIT_DB
    # A quantiser whose range starts at 0 does the work of the Relu that follows, and that is no loss.
    rectified = all(node.op in ("Relu", "Clip", "ReLU") for node in matching.pair.wiring.readers.get(name, ()))
    return snr_db(
        device, after.data, device.xp.maximum(before.data, 0) if rectified and after.data.min() >= 0 else before.data
    )


def loss_note(matching: Matching) -> list[Finding]:
    derived, noise = matching.pair.derived, {}
    for name, match in matching.matches.items():
        if not match.failure and matching.is_cut(name) and (match.loss_db is not None or match.read_as):
            parts = (SNR_LIMIT_DB if match.loss_db is None else match.loss_db, _requantising_db(matching, name, match))
            if min(parts) < SNR_LIMIT_DB and math.isfinite(min(parts)):
                noise[match.read_as or match.target, match.target] = sum(10 ** (-part / 10) for part in parts)
    if not noise:
        return []
    total, nodes, shares = sum(noise.values()), [], []
    for shown, target in sorted(noise, key=noise.__getitem__, reverse=True)[:RANKED]:
        region = working(
            derived.region(target if target in derived.graph.producers else shown, matching.boundary),
            derived.wiring,
        )
        if region:
            main = next((node for node in region if any(word in node.op for word in PRODUCTS)), region[-1])
            nodes.append(main.name)
            shares.append(
                f"{title(main)} at {-10 * math.log10(noise[shown, target]):.1f} dB ({noise[shown, target] / total:.0%})"
            )
    message = (
        f"{len(noise)} regions give up precision on purpose. By the noise that each adds to its own result, "
        f"the largest losses are: {'; '.join(shares)}. Keep these in higher precision first."
    )
    return [Finding("quantization", "note", list(dict.fromkeys(nodes)), message)]
