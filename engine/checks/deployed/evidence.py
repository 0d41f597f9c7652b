"""What the deployed run shows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from nodewise.engine.checks.deployed.findings import CureSearch
from nodewise.engine.checks.deployed.run import Deployed, Outcome
from nodewise.engine.checks.observe import Observation
from nodewise.engine.models.subject import Subject
from nodewise.engine.report.evidence import Claim, Evidence, OptimisedGraph, Requirement
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import listed


@dataclass
class AsDeployed:
    subject: Subject
    deployed: Deployed
    _diagnosed: set[object] = field(default_factory=set)  # A cure is sought once for each place.

    def requirements(self) -> list[Requirement]:
        return [Requirement("deployed", name, self.subject.maker(name)) for name in self.subject.graph.outputs]

    def evidence(self, seen: Observation, outcome: Outcome) -> Iterator[Evidence]:
        feeds = self.subject.feeds(seen.sample)
        if outcome.faults and seen.wrong:  # A node that is wrong as written may be all that is wrong as deployed.
            outcome = self.deployed.check(feeds, seen.trace, seen.wrong)
        search = CureSearch(self.deployed, feeds, seen.trace, seen.wrong)
        if outcome.crash and str(outcome.crash) not in self._diagnosed:
            self._diagnosed.add(str(outcome.crash))
            yield search.crash(self.subject.proto, outcome)
        faults = [fault for fault in outcome.faults if fault.tensor not in self._diagnosed]
        self._diagnosed.update(fault.tensor for fault in faults)
        yield from search.faults(faults)
        yield from map(Claim, self.requirements())
        if outcome.nodes:
            yield OptimisedGraph(outcome.nodes)
        why = "It is right as written, but what the optimiser made of it could not be checked."
        for name in outcome.unproven:
            if not seen.first_upstream(name, "unchecked"):
                yield Claim(Requirement("deployed", name, self.subject.maker(name)), why)
        if outcome.unjudged:
            remark(
                f"As deployed, {listed(outcome.unjudged)} could not be judged: the optimiser rewrote a part that is "
                "random, ambiguous, wrong or unchecked."
            )
