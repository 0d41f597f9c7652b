"""The module and the line behind a difference, and the mistake in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PureWindowsPath

import numpy as np

from nodewise.engine.checks.modules.judging import Departure, Judging
from nodewise.engine.checks.modules.ties import likeness_db
from nodewise.engine.checks.modules.weights import own_weights, stale, stored_behind
from nodewise.engine.checks.observe import Observation
from nodewise.engine.feeds.module import RecordedModule
from nodewise.engine.formats.module_recording import Call, Line, Run
from nodewise.engine.formats.onnx_origins import Origin
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import Node
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ops.traits import draws, is_product, passes_on
from nodewise.engine.pairs.agreement import snr_db
from nodewise.engine.pairs.thresholds import CLOSE_DB, PLAINLY_SAME_DB, UNEXPLAINED_DB
from nodewise.engine.report.schema import CodeSource
from nodewise.engine.report.wording import listed, title

STALE = "The export was made from other weights. Load the right ones, and export again."
TRAINING = "It was exported in training mode. Call eval() on the model, and export again."
BAKED = "Tracing keeps the value that it saw. Use tensor operations, or torch.cond for a branch."


@dataclass(frozen=True)
class Blame:
    call: Call
    nodes: Sequence[Node]
    why: str
    line: Line | None = None
    cause: str | None = None

    @property
    def source(self) -> CodeSource:
        return CodeSource(self.call.module, *(self.line or self.call.line or ()))


def called(call: Call) -> str:
    return f"{call.module} ({call.kind})" if call.module else f"{call.kind} itself"


def place(line: Line) -> str:
    return f"{PureWindowsPath(line[0]).name}:{line[1]}"


def _tail(file: str) -> tuple[str, ...]:
    return PureWindowsPath(file).parts[-2:]


@dataclass
class Blaming:
    module: RecordedModule
    run: Run
    seen: Observation
    origins: Mapping[Node, Origin]
    wiring: Wiring
    judging: Judging

    def blame(self, found: Departure) -> Blame:
        nodes = [node for node in found.region if self.wiring.carries_values(node)] or found.region[-1:]
        if (other := self._other_output(found)) is not None:
            why = f'"{found.name}" has the values of the module\'s output {other}, so the outputs are in another order.'
            return Blame(self.run.calls[0], nodes[-1:], why)
        nodes = self._on_activations(found, nodes) or nodes
        if found.lacks:
            call = self._maker(found.lacks)
            lacks = f"The graph lacks a step that it takes, next to {listed(list(map(title, nodes[-1:])))}."
            return self._by_its_code(Blame(call, nodes[-1:], lacks))
        calls = self._calls(found, nodes)
        explained = [
            *self._training(calls, nodes),
            *self._never_run(calls, nodes),
            *self._stale(found, calls),
        ]
        if explained:
            return explained[0]
        nodes = [node for node in nodes if not passes_on(node)] or nodes
        call = self._common(calls, nodes)
        own = [node for node in nodes if node in self.origins and self.origins[node].module == call.module] or nodes
        lines = {self.origins[node].lines[:1] for node in own if node in self.origins}
        line = next(iter(lines.pop()), None) if len(lines) == 1 else None
        return self._by_its_code(Blame(call, own, f"Look at {listed(list(map(title, own)))}." * bool(own), line))

    def _other_output(self, found: Departure) -> str | None:
        keys, values = [key for _, key in self.run.outputs], self.seen.trace.tensor(found.name)
        for place, (name, key) in enumerate(self.run.outputs) if found.key in keys and values else ():
            other = self.seen.trace.device.upload(self.module.tensor(key)).data
            if key != found.key and values and snr_db(self.seen.trace.device, values.data, other) >= PLAINLY_SAME_DB:
                return name or str(place)
        return None

    def _on_activations(self, found: Departure, nodes: Sequence[Node]) -> list[Node]:
        """Without those that only build a mask or positions, which the eager module may do otherwise, or not at all."""
        given = (*self.judging.cuts, *self.seen.sample)
        reached = {name for name in given if is_float(self.seen.trace.arrays[name].dtype)} - {found.name}
        for node in nodes:
            reached.update(node.writes if not reached.isdisjoint(node.reads) else ())
        return [node for node in nodes if not reached.isdisjoint(node.reads)]

    def _maker(self, key: str) -> Call:
        return self.run.calls[self.run.makers.get(key, 0)]

    def _calls(self, found: Departure, nodes: Sequence[Node]) -> list[Call]:
        """Those whose work lies between the ties. The first made the tensor."""
        tied = {key for name, key in self.judging.cuts.items() if name != found.name}
        keys, calls = [found.key], list[Call]()
        while keys:
            call = self._maker(key := keys.pop())
            if key in self.run.makers and not any(call is other for other in calls):
                calls.append(call)
                keys += [key for key in call.inputs if key not in tied and call.module]
        calls = calls or [self.run.calls[0]]
        return calls + [own for node in nodes if (own := self._call_of(node, calls[0])) and own not in calls]

    def _call_of(self, node: Node, near: Call) -> Call | None:
        module = self.origins[node].module if node in self.origins else None
        return near if near.module == module else next((c for c in self.run.calls if c.module == module), None)

    def _common(self, calls: Sequence[Call], nodes: Sequence[Node]) -> Call:
        """The innermost module that holds all the nodes. With no scopes, the one that made the tensor or its caller."""
        scopes = [self.origins[node].modules for node in nodes if node in self.origins]
        if not scopes:
            parent = self.run.calls[calls[0].parent or 0]
            is_leaf = not any(self.run.calls[c.parent] is calls[0] for c in self.run.calls if c.parent is not None)
            return parent if is_leaf and parent.asks and not calls[0].asks else calls[0]
        shared = [path for path in scopes[0] if all(path in other for other in scopes)]
        path = next((path for path in reversed(shared) if any(c.module == path for c in self.run.calls)), "")
        return next(call for call in (*calls, *self.run.calls) if call.module == path)

    def _training(self, calls: Sequence[Call], nodes: Sequence[Node]) -> Iterator[Blame]:
        for node in (node for node in nodes if draws(node) and self.seen.judgements[node].status == "random"):
            why, call = f"{title(node)} draws at random, where the module does not.", self._call_of(node, calls[0])
            if node.op == "Dropout" or "Dropout" in (call or calls[0]).kind:
                yield Blame(call or calls[0], [node], f"{why} {TRAINING}", cause="training")
            else:
                yield self._by_its_code(Blame(call or calls[0], [node], why))
        by_batch = [node for node in nodes if node.op == "ReduceMean" or node.attributes.get("training_mode")]
        if by_batch and "BatchNorm" in calls[0].kind and len(calls) == 1:
            why = f"The graph normalises by the batch's own statistics. {TRAINING}"
            yield Blame(calls[0], by_batch[:1], why, cause="training")

    @cached_property
    def _unexecuted(self) -> dict[Node, Line]:
        """The outermost line of each node that the eager run never came to. Files are known by their last two parts."""
        executed = {_tail(file): set(lines) for file, lines in self.module.recording.executed.items()}
        lines = {line for origin in self.origins.values() for line in origin.lines if _tail(line[0]) in executed}
        never = {line for line in lines if line[1] not in executed[_tail(line[0])]}
        # If most of a file's lines are unknown, it has been edited since the export.
        edited = {
            file for file, _ in never if 2 * sum(f == file for f, _ in never) > sum(f == file for f, _ in lines) + 1
        }
        found = {
            node: next((line for line in origin.lines if line in never and line[0] not in edited), None)
            for node, origin in self.origins.items()
        }
        return {node: line for node, line in found.items() if line}

    def _never_run(self, calls: Sequence[Call], nodes: Sequence[Node]) -> Iterator[Blame]:
        if not (never := [node for node in nodes if node in self._unexecuted]):
            return
        call, line = self._call_of(never[0], calls[0]) or calls[0], self._unexecuted[never[0]]
        why = f"{title(never[0])} comes from {place(line)}, which the module does not run: a branch differs in export."
        if asks := [ask for ask in call.asks if _tail(ask[0]) == _tail(line[0])]:
            why += f" {place(max(asks, key=lambda ask: (ask <= line, ask)))} asks whether it is being exported."
        elif call.reads:
            why += f" {place(call.reads[0])} turns a tensor into a Python value. {BAKED}"
        elif self.module.recording.training:
            why += " If that branch is for training, call eval() on the model and export again."
        yield Blame(call, never, why, line)

    def _stale(self, found: Departure, calls: Sequence[Call]) -> Iterator[Blame]:
        graph, names = self.seen.graph, {call.module for call in self.run.calls}
        unit = self.judging.loss(found.region, found.key).unit
        if folded := self._folded(found, calls, unit):
            yield folded
            return
        for call in calls:
            for name, node, ratio in stale(
                self.module, own_weights(self.module, call.module, names), graph, found.region, unit
            ):
                size = f" Its norm there is {ratio:.4g} times the module's." * (1e-3 < abs(ratio - 1) < 1e6)
                yield Blame(
                    call, [node], f'The weight "{name}" is another in {title(node)}.{size} {STALE}', cause="stale"
                )

    def _folded(self, found: Departure, calls: Sequence[Call], unit: float) -> Blame | None:
        """One product stands for two modules. If its bias is the one that folding gives, the normalisation is right."""
        working = [node for node in found.region if self.wiring.carries_values(node)]
        if len(calls) < 2 or "BatchNorm" not in calls[0].kind or len(working) != 1 or not is_product(working[0]):
            return None
        (node,), norm, product = working, calls[0], calls[1]
        before, after = (
            np.moveaxis(self.module.tensor(k).astype(np.float64), 1, 0) for k in (norm.inputs[0], found.key)
        )
        before, after = (values.reshape(len(values), -1) for values in (before, after))
        centred = before - before.mean(axis=1, keepdims=True)
        slopes = (centred * after).sum(axis=1) / np.maximum(np.square(centred).sum(axis=1), 1e-300)
        offsets, bias = (
            after.mean(axis=1) - slopes * before.mean(axis=1),
            stored_behind(self.seen.graph, node.inputs[-1]),
        )
        has_own_bias = f"{product.module}.bias" in self.module.recording.weights
        is_comparable = bias is not None and bias.shape == offsets.shape and not has_own_bias and slopes.any()
        close_db = min(CLOSE_DB, -20 * np.log10(unit) - UNEXPLAINED_DB)
        is_norm = is_comparable and likeness_db(np.asarray(bias, np.float64), offsets) < close_db
        both = f"{title(node)} is {product.module} with {norm.module} folded in, and the weights of one of them differ."
        return Blame(norm if is_norm else product, working, f"{both} {STALE}", cause="stale")

    def _by_its_code(self, blame: Blame) -> Blame:
        """What the module was seen to do that an export does not follow."""
        call, baked = blame.call, "That may be a size or a Python value that tracing has baked in."
        if self.run.resized and not call.reads:
            return replace(blame, why=f"{baked} {blame.why}")
        # A library's wrappers ask too, for every module.
        asks = [ask for ask in call.asks if call.line is None or ask[0] == call.line[0]]
        if asks and not self.run.resized:
            words = f"{listed(list(map(place, asks)))} asks whether it is being exported"
            return replace(blame, why=f"{words}: it may be that a branch differs in export. {blame.why}", line=asks[0])
        if call.reads:
            reads = f"{listed(list(map(place, call.reads)))} turns a tensor into a Python value, which may be baked in."
            return replace(blame, why=f"{reads} {BAKED} {blame.why}", line=call.reads[0])
        return blame
