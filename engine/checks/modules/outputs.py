"""The outputs have the last word: what the modules' agreement does not explain is no pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nodewise.engine.checks.budget import Reference
from nodewise.engine.checks.modules.judging import Judging, loose_rows
from nodewise.engine.checks.modules.ties import Ties
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.recorded.spread import measure_tolerances
from nodewise.engine.compare.comparison import departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.feeds.module import RecordedModule
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, ArrayModule, holds_numbers
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.thresholds import CLOSE_DB, UNEXPLAINED_DB
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.schema import Distance, Limit, OutputReport
from nodewise.engine.report.wording import title

AMPLIFICATION_DB = 36.0  # A deep model may amplify the rounding of a narrow type this much, at its outputs.
LOOSER = 32  # Times the median row's tolerance. In GPT-2 a row that attends to nothing has 185, and others up to 15.


def _far_looser(xp: ArrayModule, tolerance: Array) -> Array:
    """Beside large values, such as GPT-2's logits, a row's spread looks small. Beside the other rows' it does not."""
    rows = xp.atleast_1d(tolerance).max(axis=-1, keepdims=True)
    return (rows > LOOSER * xp.median(rows)).reshape((*tolerance.shape[:-1], 1) if tolerance.ndim else ())


@dataclass(frozen=True)
class Outputs:
    """`delivered` is `seen` with the outputs as deployed."""

    module: RecordedModule
    seen: Observation
    delivered: Observation
    ties: Ties
    judging: Judging
    has_budget: bool

    def evidence(self, about: Requirement, references: dict[str, Reference]) -> Iterator[Evidence]:
        name, module, device = about.name, self.module.recording.name, self.seen.trace.device
        if (key := self.ties.outputs.get(name) or self.judging.cuts.get(name)) is None:
            yield Claim(about, f'{module} returns nothing that "{name}" could stand for.')
            return
        want, got = device.upload(self.module.tensor(key)).data, self.delivered.trace.tensor(name)
        if got and holds_numbers(got.data) and is_float(got.dtype) != is_float(want.dtype):
            yield Diagnosis(
                "conversion", "error", about.nodes, f'"{name}" is {got.dtype}, where {module} gives {want.dtype}'
            )
        distance = got and holds_numbers(got.data) and departure(reducer_for(device.xp), got.data, want)()
        is_open = bool(self.seen.first_upstream(name, "random")) or name in self.judging.tied
        if distance and not is_open:
            references[name] = Reference(want, module)
            yield OutputReport(name, None, Distance(distance.drift.max_abs, distance.drift.snr_db, module))
        before = {name, *(read for node in self.seen.graph.upstream([name]) for read in node.reads)}
        if any(found.name in before for found in self.judging.departures):
            yield Claim(about)
        elif why := self._obstacle(name, before, want):
            yield Claim(about, why)
        elif self.has_budget or is_open or name in self.judging.plain:
            yield Claim(about)
        else:
            yield from self._end_to_end(about, key, got.data if got and distance else None, want)

    def _obstacle(self, name: str, before: set[str], want: Array) -> str | None:
        module = self.module.recording.name
        if want.size and (want != want).all():
            return f'"{name}" is NaN everywhere in {module}, so nothing was compared.'
        if not self.has_budget and any(found.name in before for found in self.judging.lossy):
            advice = "Give a budget such as min_snr, or check it against the float export."
            return f'"{name}" is quantised, and no rounding explains that loss. {advice}'
        node = next((node for tensor, node in self.judging.obstacles.items() if tensor in before), None)
        return f"It differs from {module} behind {title(node)}, which has no one known answer." if node else None

    def _end_to_end(self, about: Requirement, key: str, got: Array | None, want: Array) -> Iterator[Evidence]:
        name, seen, device = about.name, self.seen, self.seen.trace.device
        unit, own = self.judging.loss(seen.graph.upstream([name]), key).unit, seen.departures.get(name)
        of_its_own = own.drift.snr_db - UNEXPLAINED_DB if own else math.inf
        expected = max(min(CLOSE_DB, -20 * math.log10(unit) - AMPLIFICATION_DB, of_its_own), 0)
        level = -math.inf if got is None else snr_db(device, got, want)
        if got is not None and level < expected and is_float(want.dtype):
            tolerance = measure_tolerances(seen.graph, seen.sample, seen.trace, [name]).get(name)
            if tolerance is not None and tolerance.shape == want.shape:
                is_loose = loose_rows(device.xp, tolerance, want) | _far_looser(device.xp, tolerance)
                if not is_loose.all() and (level := snr_db(device, got[~is_loose], want[~is_loose])) >= expected:
                    count = f'{is_loose.sum().item()} of the {want.size} values of "{name}"'
                    why = "depend on rounding alone, as those at a position that attends to nothing do"
                    yield Limit("open", list(about.nodes), f"{count} {why}. Only the others were compared.")
        agrees = f'"{name}" agrees with {self.module.recording.name} to only {level:.1f} dB'
        why = f"Each module agrees from its own inputs, but {agrees}. If that will do, give a budget such as min_snr."
        yield Claim(about, None if level >= expected else why)
