"""The size of the loss from a narrow float, at the outputs. Whatever the regions say, those have the last word."""

from collections.abc import Iterator, Mapping

from nodewise.engine.arrays.device import HostValue
from nodewise.engine.checks.deployed.outcome import Outcome
from nodewise.engine.checks.observe import Observation
from nodewise.engine.checks.regions.holding import has_compressed_product
from nodewise.engine.compare.comparison import Departure, departure
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.ir.precision import is_float
from nodewise.engine.pairs import thresholds
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.summary import NARROW_FLOAT
from nodewise.engine.runtimes.protocol import Arithmetic

UNHARMED_DB = 100.0  # One rounding to a narrow float leaves 66 dB at most, so this output has met none.


def departures_of(seen: Observation, outputs: Mapping[str, HostValue]) -> dict[str, Departure]:
    """From the float64 run, for the outputs that hold floats and follow from the inputs alone."""
    device, found = seen.trace.device, {}
    for name, ideal in seen.ideal_outputs.items():
        if name in outputs and is_float(ideal.dtype) and not seen.first_upstream(name, "random"):
            found[name] = departure(reducer_for(device.xp), device.upload(outputs[name]).data, ideal.data)()
    return {name: distance for name, distance in found.items() if distance and not distance.blank}


def loss_evidence(seen: Observation, outcome: Outcome, arithmetic: Arithmetic) -> Iterator[Evidence]:
    if outcome.crash or outcome.faults or seen.wrong:
        return
    delivered, shown = (departures_of(seen, run) for run in (outcome.outputs or seen.trace.arrays, outcome.shown))
    for name, found in delivered.items():
        maker, snr_db = tuple(node.name for node in seen.graph.upstream([name])[-1:]), found.drift.snr_db
        figure = f'"{name}" agrees with the float64 run to only {snr_db:.1f} dB'
        # The model is no chaotic one, so what is lost is lost by the arithmetic.
        is_stable = name in seen.departures and seen.departures[name].drift.snr_db >= thresholds.CLOSE_DB
        is_telling = is_stable and seen.ideal_outputs[name].data.size >= thresholds.FEW_VALUES
        if arithmetic.narrow_unit and (found.lost if is_stable else 0):
            headline = f'As deployed, in {arithmetic.precision}, "{name}" has {found.lost} NaN or infinite values'
            yield Diagnosis("precision", "error", maker, headline, "Deploy it in float32, or rescale it.")
        elif arithmetic.narrow_unit and is_telling and snr_db < thresholds.NOTHING_KEPT_DB:
            headline = f"As deployed, in {arithmetic.precision}, {figure}"
            yield Diagnosis("precision", "error", maker, headline, "It keeps nothing. Deploy it in float32.")
        elif name in shown and is_telling:
            exposed_db = shown[name].drift.snr_db
            if snr_db < min(exposed_db - thresholds.UNEXPLAINED_DB, thresholds.CLOSE_DB):
                why = f"As deployed, {figure}, but to {exposed_db:.1f} dB in the run whose regions were judged."
                yield Claim(Requirement("deployed", name, maker), why)
    # An output that is no worse than as written has lost nothing by the arithmetic. A trace has no other run.
    written = {name: found.drift.snr_db for name, found in seen.departures.items() if outcome.outputs}
    figures = {name: found.drift.snr_db for name, found in delivered.items() if not found.lost}
    harmed = [name for name in figures if figures[name] < min(written.get(name, UNHARMED_DB), UNHARMED_DB)]
    ways = [f"computes in {arithmetic.precision}"] if arithmetic.narrow_unit else []
    if not ways and arithmetic.quantised_group and has_compressed_product(seen.graph, seen.graph.nodes):
        ways = ["quantises the inputs of products with compressed weights"]
    if ways and harmed:
        name = min(harmed, key=figures.__getitem__)
        which = f'its worst output, "{name}",' if len(figures) > 1 else f'"{name}"'
        agrees = f"agrees with the float64 run to {figures[name]:.1f} dB"
        headline = f"onnxruntime {ways[0]}, and {which} {agrees}"
        explanation = "That loss is deliberate. To hold it to a limit, set a budget."
        yield Diagnosis("quantization", "note", (), headline, explanation, cause=NARROW_FLOAT)
