"""From a seed to an original, a copy and an input."""

import collections
import contextlib
from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.mutation import conversions, quantisers, rewrites
from tests.mutation.editing import all_nodes, copy_of, pick, tidy
from tests.mutation.faults import spoil
from tests.mutation.isolation import Died, isolated
from tests.mutation.networks import draw_network
from tests.mutation.successors import successors
from tests.mutation.truth import Redraw, Truth
from tests.support.tampering import scrambled

PRECISIONS = ("float32", "float16", "int8", "4-bit")
KINDS = ("faithful", "spoilt")
NETWORKS_TO_TRY, FAULTS_TO_TRY = 100, 8


@dataclass(frozen=True)
class Rewrite:
    function: object
    seed: int

    def __call__(self, model, calibration):
        return self.function(model, np.random.default_rng(self.seed))

    def __str__(self):
        return self.function.__name__


@dataclass(frozen=True)
class Conversion:
    function: object
    options: dict = field(default_factory=dict)

    def __call__(self, model, calibration):
        return self.function(model, calibration, **self.options)

    def __str__(self):
        return f"{self.function.__name__}({', '.join(f'{name}={value}' for name, value in self.options.items())})"


@dataclass
class Mutant:
    original: onnx.ModelProto
    model: onnx.ModelProto
    inputs: dict
    description: str
    spoilt_names: set
    redraws: collections.Counter = field(default_factory=collections.Counter)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.original, folder / "original.onnx")
        onnx.save(self.model, folder / "model.onnx")
        np.savez(folder / "inputs.npz", **self.inputs)


def class_of(seed):
    """Precision and kind go round in turn, so that redraws cannot shift their shares."""
    return PRECISIONS[seed // 2 % len(PRECISIONS)], KINDS[seed % 2]


def draw_conversions(precision, rng):
    def step(function, **choices):
        return Conversion(function, {name: pick(rng, values) for name, values in choices.items()})

    if precision == "float32":
        return []
    if precision == "float16":
        return [step(conversions.float16)]
    either = (False, True)
    steps = [step(quantisers.move_scales, alpha=(0.5, 0.8))] if rng.random() < 0.25 else []
    own = {"symmetric": either, "method": ("nearest", "gptq"), "shrink": (1, 1, 0.9, 0.8), "bias_correction": either}
    if precision == "4-bit":
        own |= {"method": ("onnxruntime",), "shrink": (1,), "bias_correction": (False,)} if rng.random() < 0.5 else {}
        return [*steps, step(quantisers.weights_only, bits=(4,), block=(16, 32, 64, 128), accuracy_level=(0, 4), **own)]
    tool = pick(rng, ("dynamic", "dynamic", "QDQ", "QDQ", "QOperator", "QOperator", "weights only"))
    if tool == "weights only":
        # A fifth of the range is 25 steps of 8 bits. GPTQ would spread that over weights that lie well inside it.
        own |= {"method": ("gptq",), "shrink": (1,)} if rng.random() < 0.5 else {"method": ("nearest",)}
        return [*steps, step(quantisers.weights_only, bits=(8,), block=(None,), accuracy_level=(0,), **own)]
    if rng.random() < 0.2:
        steps.append(step(quantisers.clip_weights, percentile=(99.5, 99.9)))
    if tool == "dynamic":
        return [*steps, step(conversions.dynamic, per_channel=either, weights=("QInt8", "QUInt8"))]
    methods = ("MinMax", "Entropy", "Percentile")
    activations = ("QUInt8", "QInt8") if tool == "QDQ" else ("QUInt8",)
    return [*steps, step(conversions.static, form=(tool,), per_channel=either, method=methods, activations=activations)]


def draw_steps(precision, rng):
    def some(functions, share):
        return [Rewrite(function, rng.integers(2**32)) for function in functions if rng.random() < share]

    # onnxruntime's converters do not look into functions.
    first = some([rewrites.inline], 0 if precision == "float32" else 0.6)
    before, after = some(rewrites.BEFORE_CONVERSION, 0.25), some(rewrites.AFTER_CONVERSION, 0.15)
    return [*first, *before, *draw_conversions(precision, rng), *after]


def stages(model, steps, calibration):
    """The model before the first step and after each."""
    models = [model]
    for step in steps:
        try:
            with conversions.quietly():
                models.append(tidy(step(copy_of(models[-1]), calibration)))
        except Exception as error:  # The tools raise anything. The count shows a step that never works.
            raise Redraw(f"{step.function.__name__} raises {type(error).__name__}") from error
    return models


@contextlib.contextmanager
def counted(redraws):
    try:
        yield
    except Redraw as reason:
        redraws[str(reason)] += 1


def draw_pair(precision, kind, rng, redraws):
    network, steps = draw_network(rng), draw_steps(precision, rng)
    twins = stages(network.model, steps, network.calibration)
    if precision in ("int8", "4-bit") and not any(map(is_quantised, all_nodes(twins[-1]))):
        raise Redraw("nothing is quantised")
    truth = Truth(network.model, twins[-1], network.probes, lossy=precision != "float32")
    words = [network.description, *map(str, steps)]
    if kind == "faithful":
        description = f"{', '.join(words)}; off by {max(truth.loss.values()):.2g}"
        return Mutant(network.model, twins[-1], network.probes[0], description, set())
    for _ in range(FAULTS_TO_TRY):
        with counted(redraws):
            place = pick(rng, (0, len(steps), rng.integers(len(steps) + 1)))
            model = copy_of(twins[place])
            fault, names = spoil(model, rng)
            model = stages(tidy(model), steps[place:], network.calibration)[-1]
            evidence = truth.evidence_against(model)
            names |= successors(model, twins[-1], names)
            words.insert(place + 1, f"[{fault}]")
            return Mutant(network.model, model, network.probes[0], f"{', '.join(words)}; {evidence}", names)
    raise Redraw("no fault shows in the network")


def is_quantised(node):
    return any(word in node.op_type for word in ("uantize", "QLinear", "Integer", "NBits"))


def disguise(mutant, rng):
    """Take away help that real models do not give: seeds for the random nodes, and names in common."""
    if rng.random() < 0.7:
        for node in (*all_nodes(mutant.original), *all_nodes(mutant.model)):
            for attribute in [attribute for attribute in node.attribute if attribute.name == "seed"]:
                node.attribute.remove(attribute)
    if rng.random() < 0.5:
        nodes = all_nodes(mutant.model)
        spoilt = [node for node in nodes if any(name in f"{node.name} {node.output}" for name in mutant.spoilt_names)]
        mutant.model, names = scrambled(mutant.model, rng.integers(2**32))
        mutant.spoilt_names |= {names[node.output[0]] for node in spoilt}
        mutant.description += "; scrambled"


def draw_once(seed, attempt):
    """A mutant or None, and what was drawn again on the way."""
    rng, redraws = np.random.default_rng([seed, attempt]), collections.Counter()
    with counted(redraws):
        mutant = draw_pair(*class_of(seed), rng, redraws)
        disguise(mutant, rng)
        return mutant, redraws
    return None, redraws


def draw_mutant(seed):
    redraws = collections.Counter()
    for attempt in range(NETWORKS_TO_TRY):
        try:
            mutant, reasons = isolated(draw_once, seed, attempt)
        except Died:
            mutant, reasons = None, ["onnxruntime kills its process"]
        redraws.update(reasons)
        if mutant:
            mutant.redraws = redraws
            return mutant
    raise RuntimeError(f"Seed {seed} gives no mutant: {dict(redraws)}")
