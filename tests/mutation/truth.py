"""Whether a copy is faithful or spoilt, by plain onnxruntime. nodewise has no say here.

How a copy was made does not settle what it is. A change can be harmless (a dead channel, an equal operator), or hide
under the copy's honest loss, and onnxruntime's tools and kernels have faults of their own. So a copy is used only where
its outputs leave no doubt. Any other is drawn again, and the reason is counted.

The evidence is a few probes: the input that nodewise gets, and others that take each branch and read each table row.
Random nodes are given a seed, so that all the models draw the same numbers. Distances are RMS, over the elements where
the original and the faithful copy are both finite.

A copy is faithful if it was made by faithful steps and, on every probe,
- onnxruntime runs it, both as written and as deployed, and the two agree to within the copy's own loss. Otherwise
  there is a real fault, onnxruntime's, and nodewise is right to report it;
- each float output keeps 6 dB of the original, since nodewise rightly fails an output that keeps next to nothing. In
  float32 it must agree to within rounding;
- it is finite wherever the original is. An integer cannot hold a NaN, so a lossy copy may be finite in more places.

A copy is spoilt if it runs and, as written and on some probe, an output is far from both the original and the copy's
faithful twin, which is made by the same steps without the fault. Far means
- another shape, or a NaN or an infinity where there is none in the input or in either of the others; or
- well beyond float rounding, and 4 times the twin's largest distance from the original on any probe. A harmless change
  can make every rounding fall differently, but that moves a copy by only about 1.4 times its loss; or
- for indices, the same in the share of elements that differ, with a floor that a few near-ties cannot reach.
"""

import numpy as np
import onnxruntime

from tests.mutation.editing import all_nodes

Level = onnxruntime.GraphOptimizationLevel

ROUNDING = 1e-4  # Of the output's RMS. These networks stay about a hundred times below it.
CLEARLY_BEYOND_ROUNDING = {False: 1e-3, True: 5e-3}  # By whether the copy is lossy.
CLEARLY_BEYOND_LOSS = 4
CLEAR_SHARE_OF_INDICES = 0.25
LARGEST_LOSS = 0.5  # 6 dB.


class Redraw(Exception):
    """The draw proves nothing. The message is the reason, under which it is counted."""


def open_session(model, level, save_to="", unsaturated=False):
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(save_to)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", str(int(unsaturated)))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(model, samples, level=Level.ORT_DISABLE_ALL, unsaturated=False):
    session = open_session(model, level, unsaturated=unsaturated)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, sample), strict=True)) for sample in samples]


def run_or_redraw(what, *arguments):
    try:
        return run(*arguments)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise Redraw(f"onnxruntime cannot run {what}") from error


def distance(got, want, held):
    """As a share of the RMS of `want`, or for indices as the share that differ."""
    if want.dtype.kind != "f":
        return np.mean(got != want)
    held = held & np.isfinite(got)
    got, want = got[held].astype("float64"), want[held].astype("float64")
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)


class Truth:
    """An original and its faithful copy, against which spoilt copies are measured. Raises Redraw if it is in doubt."""

    def __init__(self, original, twin, probes, lossy):
        self.probes, self.lossy = probes, lossy
        self.original = run_or_redraw("the original", original, probes)
        run_or_redraw("the original as deployed", original, probes[:1], Level.ORT_ENABLE_ALL)
        self.twin = run_or_redraw("the faithful copy", twin, probes)
        deployed = run_or_redraw("the faithful copy as deployed", twin, probes, Level.ORT_ENABLE_ALL)
        if any(node.op_type == "QuantizeLinear" for node in all_nodes(twin)):
            [exact] = run_or_redraw("the faithful copy unsaturated", twin, probes[:1], Level.ORT_ENABLE_ALL, True)
            if not all(np.array_equal(exact[name], deployed[0][name], equal_nan=True) for name in exact):
                raise Redraw("onnxruntime's 8-bit products saturate")
        self.loss = {
            name: max(
                self.faithful_loss(*(side[name] for side in sides))
                for sides in zip(self.original, self.twin, deployed, strict=True)
            )
            for name in self.original[0]
        }

    def faithful_loss(self, want, written, deployed):
        if not want.shape == written.shape == deployed.shape:
            raise Redraw("the faithful copy has another shape")
        held = np.isfinite(want)
        loss = distance(written, want, held)
        if want.dtype.kind != "f":
            if (deployed != written).any():
                raise Redraw("onnxruntime gives other indices as deployed")
            return loss
        if held.mean() < 0.5 or not want[held].any():
            raise Redraw("the original's output is empty of signal")
        for got in (written, deployed):
            if not np.isfinite(got[held]).all() or (not self.lossy and np.isfinite(got[~held]).any()):
                raise Redraw("the faithful copy is finite in other places")
        if not self.lossy and loss > ROUNDING:
            raise Redraw("the float32 copy differs beyond rounding")
        if max(loss, distance(deployed, want, held)) > LARGEST_LOSS:
            raise Redraw("the faithful copy keeps under 6 dB")
        if distance(deployed, written, held) > max(2 * loss, ROUNDING):
            raise Redraw("onnxruntime gets the faithful copy wrong as deployed")
        return loss

    def evidence_against(self, spoilt):
        """Where the copy first shows that it is spoilt."""
        run_or_redraw("the spoilt copy", spoilt, self.probes[:1], Level.ORT_ENABLE_ALL)
        for number, outputs in enumerate(run_or_redraw("the spoilt copy", spoilt, self.probes)):
            for name, got in outputs.items():
                if how := self.difference(number, name, got):
                    return f"{name} on {f'probe {number}' if number else 'the input'}: {how}"
        raise Redraw("the fault does not show clearly")

    def difference(self, number, name, got):
        want, twin = self.original[number][name], self.twin[number][name]
        if got.shape != want.shape:
            return "another shape"
        finite_input = all(np.isfinite(value).all() for value in self.probes[number].values())
        held = np.isfinite(want) & np.isfinite(twin)
        if finite_input and not np.isfinite(got[held]).all():
            return "not finite"
        if not finite_input and want.dtype.kind != "f":
            return None  # The rank of a NaN is not defined.
        floor = CLEARLY_BEYOND_ROUNDING[self.lossy] if want.dtype.kind == "f" else CLEAR_SHARE_OF_INDICES
        apart = min(distance(got, twin, held), distance(got, want, held))
        if apart > max(floor, CLEARLY_BEYOND_LOSS * self.loss[name]):
            return f"off by {apart:.2g}, its twin by {self.loss[name]:.2g}"
        return None
