"""The model held to itself: its cache, and padding, must not change what it predicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.decoding.exact import ExactRun
from nodewise.engine.checks.decoding.padding import Batch
from nodewise.engine.checks.decoding.parting import Window, agreement_db, parting, possible
from nodewise.engine.checks.modules.ties import likeness_db
from nodewise.engine.errors import Unsupported
from nodewise.engine.feeds.decoder import CROSS, Decoder
from nodewise.engine.interpret.walk import Misfit
from nodewise.engine.ir.graph import HostArray, Node, Sample
from nodewise.engine.ops.traits import nodes_inside
from nodewise.engine.pairs.thresholds import PLAINLY_SAME_DB, SAME_QUANTISED_SCORES_DB
from nodewise.engine.report.evidence import Claim, Diagnosis, Evidence, Requirement
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import listed, title

NEARLY_WORST_DB = 10.0
# These round an activation in a way that the exact run cannot undo, and two branches need not round alike.
ROUNDING = {"QuantizeLinear", "QAttention", "DynamicQuantizeLSTM"}
CACHE_ADVICE = "Look at the positions, the mask and how the cache is read and written."


def logits_db(got: HostArray, want: HostArray) -> float:
    """Of one prediction. A shift of all logits changes no probability, and would only flatter the agreement."""
    counted = possible(got, want)
    if not np.array_equal(np.isfinite(got[counted]), np.isfinite(want[counted])):
        return -np.inf
    a, b = (np.nan_to_num(x[counted], posinf=0, neginf=0) for x in (got, want))
    return likeness_db(a - a.mean(), b - b.mean())


def step_title(step: int) -> str:
    return f"decode step {step}" if step else "the prefill"


@dataclass
class Consistency:
    """The runtime's figures settle most models. Where its rounding or quantisation blurs them, the exact runs do."""

    decoder: Decoder
    device: Device

    @property
    def _same_db(self) -> float:
        graph = self.decoder.model.graph
        operators = {inner.op for node in graph.nodes for inner in (node, *nodes_inside(node))}
        return SAME_QUANTISED_SCORES_DB if operators & ROUNDING else PLAINLY_SAME_DB

    def _run(self, sample: Sample) -> ExactRun:
        return ExactRun(self.device, self.decoder.model.graph, sample, keep_all=True)

    def of_the_cache(self, tokens: Sequence[int], prompt: int, agreements: Sequence[float]) -> Iterator[Evidence]:
        """`agreements` has the runtime's figure for the prefill and for each step."""
        if (worst := min(agreements)) >= PLAINLY_SAME_DB:
            return
        suspect = next(step for step, db in enumerate(agreements) if db <= worst + NEARLY_WORST_DB)
        # Two steps are run, since the second reads what the first has written.
        steps = range(max(suspect - 1, 1), min(max(suspect, 2), len(agreements) - 1) + 1)
        about, start = Requirement("decoding", "cache"), prompt + steps.start - 1
        try:
            fault = self._first_parting(tokens[: start + len(steps)], start, [0, *steps])
        except (Unsupported, Misfit) as error:
            why = (
                f"Through the cache, the logits agree with one pass to {worst:.0f} dB, and the engine cannot tell why."
            )
            yield Claim(about, f"{why} {error}")
            return
        why = f"As deployed, the cache changes the logits by rounding or quantisation, to {worst:.0f} dB at worst."
        yield fault or Limit("outputs", [], f"{why} In float64, {listed(list(map(step_title, steps)))} agreed.")

    def _first_parting(self, tokens: Sequence[int], start: int, steps: Sequence[int]) -> Diagnosis | None:
        decoder, count, progress = self.decoder, len(tokens), None
        whole, end = self._run(decoder.feeds([tokens], None)[0]), 0
        for step in steps:
            begin, end = end, end + 1 if step else start
            sample, mask = decoder.feeds([tokens[begin:end]], progress)
            run = self._run(sample)
            progress = decoder.after(sample, mask, run.tensors, progress is None)
            ours = Window(run, end - begin, end, slice(None), slice(None))
            theirs = Window(whole, count, count, slice(begin, end), slice(end))
            if step:
                headline, advice = "Decoding through the cache does not give the logits of one pass", CACHE_ADVICE
            else:
                headline, advice = "The logits of a token depend on the tokens after it", "Look at the causal mask."
            if found := self._compared(ours, theirs, headline, advice, step):
                return found
        return None

    def of_padding(self, batch: Batch, row: int, alike: Batch, count: int) -> Iterator[Evidence]:
        """That row of the batch has `count` tokens, and must give what it gives in the other batch."""
        try:
            runs = [self._runs_of(each) for each in (batch, alike)]
        except (Unsupported, Misfit) as error:
            yield Claim(Requirement("decoding", "padding"), f"The engine cannot run the padded prompt. {error}")
            return
        cause = "Padding of the encoder's source" if batch.context else "Padding or another row of the batch"
        headline = f"{cause} changes the logits"
        for step, pair in enumerate(zip(*runs, strict=True)):
            windows = []
            for run, size in zip(pair, (len(batch.rows[0]), len(alike.rows[0])), strict=True):
                keys = slice(size - count, None)
                windows.append(Window(run, 1 if step else size, size + step, slice(None) if step else keys, keys, row))
            if found := self._compared(windows[0], windows[1], headline, CACHE_ADVICE, step):
                yield found
                return

    def _runs_of(self, batch: Batch) -> list[ExactRun]:
        decoder = batch.decoder_of(self.decoder)
        sample, mask = decoder.feeds(batch.rows, None, batch.real)
        runs = [self._run(sample)]
        if batch.following:
            progress = decoder.after(sample, mask, runs[0].tensors, True)
            runs.append(self._run(decoder.feeds(batch.following, progress)[0]))
        return runs

    def _compared(self, ours: Window, theirs: Window, headline: str, advice: str, step: int) -> Diagnosis | None:
        logits, last = self.decoder.logits, ours.run.tensors[self.decoder.logits]
        only_last = last.size == last.shape[-1] and theirs.run.tensors[logits].size == last.size
        if only_last and (theirs.queries.stop or theirs.new) != theirs.new:  # The model gives no earlier logits.
            return None
        if (level := agreement_db(ours, theirs, logits, is_logits=True)) is None or level >= self._same_db:
            return None
        nodes = parting(ours, theirs, logits)
        read = [name for name in nodes[0].reads if name in self.decoder.states and not CROSS.search(name)]
        writers = [w for name in read if (w := _writer(ours.run, self.decoder.states[name])) not in (None, *nodes)]
        where, outer = f"The two runs part at {title(nodes[0])}", ours.run.outer[nodes[0]]
        where += f", in the {_branch(outer, nodes[0])} of {outer.name}" * (outer is not nodes[0])
        where += f", and that reaches {listed(list(map(title, nodes[1:])))}" * bool(nodes[1:])
        where += "".join(f". It reads a cache that {title(writer)} writes" for writer in writers[:1] if writer)
        names = tuple(dict.fromkeys(ours.run.outer[node].name for node in (*nodes, *writers) if node))
        explanation = f"In float64 they agree to only {level:.1f} dB. {where}. {advice}"
        return Diagnosis("model", "error", names, headline, explanation, step=step)


def _branch(choice: Node, inner: Node) -> str:
    body = choice.attributes.get("then_branch")
    holders = body.graph.nodes if body else ()
    return "then_branch" if any(inner in (node, *nodes_inside(node)) for node in holders) else "else_branch"


def _writer(run: ExactRun, name: str) -> Node | None:
    while (maker := run.makers.get(name := run.aliases.get(name, name))) and maker.op == "Identity":
        name = maker.inputs[0]
    return maker
