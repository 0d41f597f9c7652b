"""Where and why a tensor differs from its recording."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.checks.drift import ideal_run
from nodewise.engine.checks.observe import Observation
from nodewise.engine.feeds.batches import batch_size, piece
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import HostArray, Node, Sample
from nodewise.engine.ir.values import as_array, holds_numbers, is_numbers
from nodewise.engine.ops.traits import is_quantised, operator_of, passes_on
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.thresholds import CLOSE_DB, GAIN_DB
from nodewise.engine.report.wording import listed, title

MOST_SUSPECTS = 8  # To name more would say nothing.
STATUSES = {"wrong": "is computed wrongly", "random": "is random", "ambiguous": "has no one answer"}


@dataclass(frozen=True)
class Difference:
    seen: Observation
    feeds: Sample
    target: str
    recorded: HostArray
    off: HostArray | None  # The elements beyond the tolerance, if the two have one shape.
    compared: Container[str]  # The recorded tensors. What lies before one of them is for that one to show.

    def culprits(self) -> tuple[list[Node], str]:
        """The nodes that may be the cause, and the reason in words."""
        for status, clause in STATUSES.items():
            if (node := self.seen.first_upstream(self.target, status)) and node in self._suspects(every=True):
                return [node], f"It depends on {title(node)}, which {clause}."
        if node := self._mixes_rows():
            return [node], (
                f"Run alone, a row gives the recorded values: {title(node)} makes a row depend on its neighbours in "
                "the batch. Record with the same batches, or change that node."
            )
        suspects = self._suspects()
        why = "onnxruntime runs the model rightly, so the model or its inputs differ from what made the recording."
        if any(map(is_quantised, suspects)):
            why += " If that was not quantised, give a budget such as --min-snr, or the original with --against."
        if len(suspects) > MOST_SUSPECTS:
            return [], f"{why} Any of {len(suspects)} nodes may be the cause; record inner tensors to find it."
        return suspects, f"{why} Look at {listed(list(map(title, suspects)))}." if suspects else why

    def _suspects(self, every: bool = False) -> list[Node]:
        """Those between the recorded tensors and this one. One that only passes values on merely shows a difference."""
        wiring = Wiring(self.seen.graph, self.feeds)
        region = wiring.before(self.target, self.compared.__contains__)
        working = region if every else list(filter(wiring.carries_values, region)) or region[-1:]
        is_rearranged = self.off is None or np.allclose(np.sort(self._got(), None), np.sort(self.recorded, None), 1e-3)
        return working if every or is_rearranged else [node for node in working if not passes_on(node)] or working

    def _got(self) -> HostArray:
        tensor = self.seen.trace.tensor(self.target)
        assert tensor is not None
        return np.asarray(on_host(as_array(self.seen.trace.device.xp, tensor.data)))

    def pattern(self) -> str:
        """What the elements that are off have in common."""
        if self.off is None or self.off.ndim < 2 or self.off.all() or len(self.off) < 2:
            return ""
        rows, columns = self.off.reshape(len(self.off), -1).any(axis=1), self.off.reshape(-1, self.off.shape[-1])
        for name, fed in self.feeds.items():
            if is_numbers(fed) and fed.shape[:1] == rows.shape:
                has_nan = (fed != fed).reshape(len(fed), -1).any(axis=1)
                if not has_nan.all() and has_nan[rows].all():
                    return f'Only rows with NaN in "{name}" differ, so the two treat missing values differently.'
        wrong = np.flatnonzero(columns.any(axis=0))
        # Enough rows must be off for the other columns to have been spared by more than chance.
        if len(wrong) < columns.shape[1] and columns.sum() >= 4 * len(wrong):
            return f"Along the last axis, only {listed(list(map(str, wrong)))} of {columns.shape[1]} differ."
        return ""

    def tied_at(self) -> Node | None:
        """The node at which the two merely chose differently among equal values."""
        graph, name = self.seen.graph, self.target
        while (node := graph.producers.get(name)) and passes_on(node):
            name = node.inputs[0]
        if node is None or operator_of(node) not in ("TopK", "ArgMax", "ArgMin") or name != node.outputs[-1]:
            return None
        scores, ours = self.seen.trace.on_host(node.inputs[0]), self.seen.trace.on_host(name)
        axis = node.attributes.get("axis", -1 if node.op == "TopK" else 0)
        if self.off is None or self.recorded.dtype.kind not in "iu" or self.recorded.size != ours.size:
            return None
        ours = ours if ours.ndim == scores.ndim else np.expand_dims(ours, axis)
        theirs = self.recorded.reshape(ours.shape).astype(np.int64)
        if (
            theirs.min() < 0
            or theirs.max() >= scores.shape[axis]
            or (np.diff(np.sort(theirs, axis), axis=axis) == 0).any()
        ):
            return None
        chosen = [np.take_along_axis(scores, each, axis) for each in (ours, theirs)]
        return node if np.array_equal(chosen[0], chosen[1]) else None

    def _mixes_rows(self) -> Node | None:
        """The first node that gives a row something else when it runs alone, if the recording was made so."""
        seen, device = self.seen, self.seen.trace.device
        count = batch_size(seen.graph, self.feeds)
        if self.off is None or not count or count < 2 or self.off.shape[:1] != (count,):
            return None
        row = int(self.off.reshape(count, -1).sum(axis=1).argmax())
        rows, sizes, first = slice(row, row + 1), Wiring(seen.graph, self.feeds).sizes, None
        recorded = device.upload(self.recorded[rows]).data
        for node, name, alone in self._alone(rows):
            whole = seen.trace.tensor(name)
            if whole is None or name in sizes or not holds_numbers(whole.data):
                continue
            part = whole.data if whole.data.shape == alone.shape else whole.data[rows]
            if first is None and part.shape == alone.shape and snr_db(device, part, alone) < CLOSE_DB + GAIN_DB:
                first = node
            if name == self.target and snr_db(device, alone, recorded) > snr_db(device, part, recorded) + GAIN_DB:
                return first
        return None

    def _alone(self, rows: slice) -> Iterator[tuple[Node, str, HostArray]]:
        steps = ideal_run(
            self.seen.trace.device, self.seen.graph, piece(self.seen.graph, self.feeds, rows), lambda name: None
        )
        return ((node, name, t.data) for node, made in steps for name, t in made.items() if holds_numbers(t.data))
