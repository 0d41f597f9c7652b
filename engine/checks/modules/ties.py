"""Which recorded tensors each tensor of the graph may stand for. The modules' scopes say so, and else the values."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from nodewise.engine.arrays.device import on_host
from nodewise.engine.checks.observe import Observation
from nodewise.engine.formats.module_recording import Run
from nodewise.engine.formats.onnx_origins import Origin
from nodewise.engine.interpret.wiring import Wiring
from nodewise.engine.ir.graph import HostArray, Node, Shape
from nodewise.engine.ir.precision import is_float
from nodewise.engine.ir.values import Array, is_numbers
from nodewise.engine.pairs.thresholds import HUGE, LOSSY_LIKENESS_DB, TELLING_SIZE

GLIMPSED = 1024  # Elements by which a partner is chosen. The choice is then held to all of them.
Form = tuple[Shape, bool]  # A shape, and whether the values are floats.


def glimpse(values: Array) -> HostArray:
    """Some elements from all over the tensor. A mask's infinities and huge values count as one."""
    some = np.random.default_rng(0).integers(values.size, size=GLIMPSED) if values.size > GLIMPSED else slice(None)
    chosen: HostArray = on_host(values.reshape(-1)[some]).astype(np.float64)
    return np.asarray(np.clip(np.nan_to_num(chosen), -HUGE * HUGE, HUGE * HUGE))


def likeness_db(got: HostArray, want: HostArray) -> float:
    signal, noise = float(np.vdot(want, want)), float(np.vdot(got - want, got - want))
    return math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf


def form_of(values: Array) -> Form:
    return values.shape, is_float(values.dtype)


class Ties:
    def __init__(
        self, run: Run, tensor: Callable[[str], HostArray], seen: Observation, origins: Mapping[Node, Origin]
    ) -> None:
        self._run, self._seen, self.origins = run, seen, origins
        self.wiring = Wiring(seen.graph, seen.sample)
        self.forms: dict[str, Form] = {}
        self.glimpses: dict[str, HostArray] = {}
        for key in dict.fromkeys([*run.makers, *(key for _, key in (*run.outputs, *run.draws))]):
            self.forms[key], self.glimpses[key] = form_of(values := tensor(key)), glimpse(values)

    @cached_property
    def _traced(self) -> dict[str, Array]:
        """In graph order, the tensors that depend on the inputs."""
        arrays, varying = self._seen.trace.arrays, self.wiring.varying
        names = (name for name in self._seen.graph.producers if name in varying)
        return {name: arrays[name] for name in names if is_numbers(arrays.get(name)) and arrays[name].size}

    def likeness(self, values: Array, key: str) -> float:
        return likeness_db(glimpse(values), self.glimpses[key]) if self.forms[key] == form_of(values) else -math.inf

    def _edges(self) -> Iterator[tuple[str, str, bool]]:
        """Each tensor that enters or leaves a module's nodes, with the module, and whether it leaves."""
        graph = self._seen.graph

        def modules(node: Node) -> set[str]:
            return set(self.origins[node].modules) if node in self.origins else set()

        for name in self._traced:
            own, readers = modules(graph.producers[name]), list(map(modules, self.wiring.readers.get(name, ())))
            for reader in [*readers, *[set[str]()] * (name in graph.outputs)]:
                yield from ((name, module, True) for module in own - reader)
                yield from ((name, module, False) for module in reader - own)

    @cached_property
    def candidates(self) -> dict[str, list[str]]:
        """In graph order. Each list is in the order of the recording."""
        passing: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for call in self._run.calls:
            passing[call.module, False] += call.inputs
            passing[call.module, True] += call.outputs
        found: dict[str, set[str]] = defaultdict(set)
        for name, module, leaves in self._edges():
            found[name].update(k for k in passing[module, leaves] if self.forms.get(k) == form_of(self._traced[name]))
        # A module that is called twice running has no edge between its calls.
        counts = defaultdict[str, int](int)
        for call in self._run.calls:
            counts[call.module] += 1
        repeated = {key for call in self._run.calls if counts[call.module] > 1 for key in call.outputs}
        scoped = set().union(*found.values()) - repeated
        for key, name in self._by_value([key for key in self._run.makers if key not in scoped]):
            found[name].add(key)
        order = {key: place for place, key in enumerate(self.forms)}
        return {name: sorted(found[name], key=order.__getitem__) for name in self._traced if found[name]}

    def _by_value(self, keys: list[str]) -> Iterator[tuple[str, str]]:
        """Each with the traced tensor that is most like it, or with several that are equal."""
        wanted, alike = {self.forms[key] for key in keys}, defaultdict[Form, dict[str, HostArray]](dict)
        for name, values in self._traced.items():
            if form_of(values) in wanted:
                alike[form_of(values)][name] = glimpse(values)
        stacks = {form: np.stack(list(glimpses.values())) for form, glimpses in alike.items()}
        for key in keys:
            if (form := self.forms[key]) in stacks and len(np.unique(want := self.glimpses[key])) >= TELLING_SIZE:
                noise = np.square(stacks[form] - want).sum(axis=1)
                if likeness_db(stacks[form][noise.argmin()], want) >= LOSSY_LIKENESS_DB:
                    yield from ((key, name) for name in itertools.compress(alike[form], noise == noise.min()))

    def draws(self) -> Iterator[tuple[str, str]]:
        """The graph's random tensors with the module's, where both make as many of one kind and shape."""
        ours, theirs = defaultdict[object, list[str]](list), defaultdict[object, list[str]](list)
        for node, judgement in self._seen.judgements.items():
            is_standard = (node.attributes.get("mean", 0), node.attributes.get("scale", 1)) == (0, 1)
            is_standard &= (node.attributes.get("low", 0), node.attributes.get("high", 1)) == (0, 1)
            if judgement.status == "random" and is_standard and node.outputs[0] in self._traced:
                ours[node.op.removesuffix("Like"), self._traced[node.outputs[0]].shape].append(node.outputs[0])
        for op, key in self._run.draws:
            theirs[op, self.forms[key][0]].append(key)
        return (
            pair
            for kind in ours
            if len(ours[kind]) == len(theirs[kind])
            for pair in zip(ours[kind], theirs[kind], strict=True)
        )

    @cached_property
    def outputs(self) -> dict[str, str]:
        """For each output of the graph, the module's: by name, else by position, and else by shape and value."""
        names, theirs, arrays = self._seen.graph.outputs, self._run.outputs, self._seen.trace.arrays
        paired = {name: key for name, key in theirs if name and name in names}
        left, spare = [name for name in names if name not in paired], [(n, k) for n, k in theirs if n not in paired]
        if len(left) == len(spare) and (len(left) == 1 or not any(name for name, _ in spare)):
            return paired | {name: key for name, (_, key) in zip(left, spare, strict=True)}
        scores = [
            (self.likeness(arrays[name], key), -place, name, key)
            for name in left
            for place, (_, key) in enumerate(spare)
            if is_numbers(arrays.get(name)) and self.forms[key] == form_of(arrays[name])
        ]
        taken = set[int]()
        for _, place, name, key in sorted(scores, reverse=True):
            if name not in paired and place not in taken:
                paired[name] = key
                taken.add(place)
        return paired
