"""From a model with a cache or a state to the runs that a verification makes, and what the loops have shown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nodewise.engine.arrays.device import Device
from nodewise.engine.checks.decoding.consistency import Consistency, logits_db, step_title
from nodewise.engine.checks.decoding.generation import Written, generation_of, held_to_budget
from nodewise.engine.checks.decoding.loop import Loop, Runner, Step
from nodewise.engine.checks.decoding.padding import PADDING, Batch, counterparts, padded_batch, padded_source
from nodewise.engine.checks.plan import Plan, Trial, with_recordings
from nodewise.engine.errors import InputError
from nodewise.engine.feeds.decoder import Decoder
from nodewise.engine.feeds.feeding import Feeding
from nodewise.engine.feeds.generated.dry_run import dry_run
from nodewise.engine.feeds.prompts import Prompt, Words, prompts_of, read_tokenizer
from nodewise.engine.feeds.state import state_pairs
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import HostArray, Sample
from nodewise.engine.models.loading import load_model
from nodewise.engine.pairs.thresholds import CLOSE_DB, PLAINLY_SAME_DB, UNEXPLAINED_DB
from nodewise.engine.report.evidence import Diagnosis, Evidence
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.schema import Limit
from nodewise.engine.report.wording import counted, title
from nodewise.engine.request import STEPS, Request

Opener = Callable[[Model, bool], Runner]  # The flag says whether it is the model under test.
ONE_PASS = "one pass"


@dataclass
class _Planning:
    decoder: Decoder
    original: Decoder | None
    feeding: Feeding | None
    request: Request
    device: Device
    trials: list[Trial] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    written: list[Written] = field(default_factory=list)
    # The exact runs wait until the sessions are closed, and their memory is free.
    later: list[Iterator[Evidence]] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return STEPS if self.request.options.decoding.steps is None else self.request.options.decoding.steps

    def _steps_for(self, prompt: Prompt) -> int:
        capacity = self.decoder.capacity
        if capacity is None or len(prompt.tokens) + self.steps <= capacity:
            return self.steps
        if len(prompt.tokens) > capacity:
            raise InputError(
                "wrong_input", f"The prompt has {len(prompt.tokens)} tokens, and the cache holds {capacity}."
            )
        remark(f"The cache holds {capacity} tokens, so decoding ended there.")
        return capacity - len(prompt.tokens)

    def _for_original(self, sample: Sample) -> Sample:
        return self.feeding.for_original(sample) if self.feeding else sample

    def lead(self, prompt: Prompt, run: Runner) -> Loop:
        """The original writes, and the model is then given its tokens."""
        assert self.original is not None
        loop = Loop(replace(self.original, context=self._for_original(prompt.context)), run)
        loop.feed([prompt.tokens])
        loop.greedily(self._steps_for(prompt))
        if not loop.logits:
            raise InputError("wrong_input", f"The original, {self.original.model.name}, does not run on the prompt.")
        parts = [port.name for port in self.original.parts.values()]  # The model may lack one, such as the positions.
        steps = [Step({name: step.sample[name] for name in parts}, None) for step in loop.steps]
        return replace(loop, steps=steps, progress=None)

    def follow(self, prompt: Prompt, run: Runner, leader: Loop | None) -> None:
        decoder = replace(self.decoder, context=prompt.context)
        (loop := Loop(decoder, run)).feed([prompt.tokens])
        chosen = [int(row.argmax()) for row in leader.logits] if leader else loop.greedily(self._steps_for(prompt))
        for token in chosen[:-1] if leader else ():
            loop.feed([[token]])
        tokens, done = [*prompt.tokens, *chosen[: max(len(loop.logits) - 1, 0)]], len(loop.logits)
        got = np.concatenate(loop.logits) if done else None
        want = np.concatenate(leader.logits[:done]) if leader and done else None
        self._add_trials(loop, leader, len(prompt.tokens), got, want)
        if got is None:
            return
        one_pass = self._hold_to_one_pass(decoder, run, tokens, len(prompt.tokens), got)
        if want is not None and want.shape == got.shape:
            self.written.append(Written(prompt.tokens, got, want, _left_to_itself(loop, prompt, got, want)))
        elif leader is None:
            self.written.append(Written(prompt.tokens, got, got if one_pass is None else one_pass, chosen))
        if len(self.written) <= 1 and decoder.takes_padding:
            self._pad(decoder, run, prompt.tokens)
        if len(self.written) <= 1 and (batches := padded_source(decoder, prompt.tokens, chosen[: self.steps])):
            self._pad_the_source(decoder, run, *batches)

    def _pad_the_source(self, decoder: Decoder, run: Runner, padded: Batch, short: Batch) -> None:
        ours, theirs = (_fed(decoder, run, batch) for batch in (padded, short))
        if ours.has_stopped or theirs.has_stopped:
            why = "It does not take a shorter source, so padding on the encoder's side was not tried."
            self.evidence.append(Limit("shapes", [], why))
        elif any(logits_db(a[0], b[0]) < PLAINLY_SAME_DB for a, b in zip(ours.logits, theirs.logits, strict=True)):
            self.later.append(Consistency(decoder, self.device).of_padding(padded, 0, short, len(padded.rows[0])))

    def _trial(self, step: Step, number: int, **fields: object) -> Trial:
        trial = Trial(step.sample, step.sample, slice(None), None, len(self.trials), step=number, is_paired=False)
        return replace(trial, **fields)  # type: ignore[arg-type]

    def _add_trials(
        self, loop: Loop, leader: Loop | None, prompt: int, got: HostArray | None, want: HostArray | None
    ) -> None:
        """The original is matched in the prefill, in the last step, and in the first that is far worse.

        A quantised model's noise can hide a wrong position from the logits, and the last step has come farthest.
        """
        paired = {0, len(loop.logits) - 1}
        if got is not None and want is not None and got.shape == want.shape:
            levels = [logits_db(a, b) for a, b in zip(got, want, strict=True)]
            limit = min(PLAINLY_SAME_DB, levels[0] - UNEXPLAINED_DB)
            paired.update([number for number, level in enumerate(levels) if level < limit][:1])
        for number, step in enumerate(loop.steps):
            if step.outputs is None and number and self._explain_stop(step, number, prompt + number - 1):
                continue
            trial = self._trial(step, number)
            if number in paired and leader:
                original = leader.steps[number].sample | self._for_original(step.sample)
                trial = replace(trial, original=original, is_paired=True)
            self.trials.append(trial if number <= 1 or trial.is_paired else replace(trial, delivered=step.outputs))

    def _explain_stop(self, step: Step, number: int, cached: int, what: str | None = None) -> bool:
        """False if the engine gets through it, so that the runtime is to be asked."""
        if (misfit := dry_run(self.device, self.decoder.model.graph, step.sample).misfit) is None:
            return False
        cause = f"{title(misfit.node)} cannot run: {misfit}"
        if what or number > 2:  # A model may well take one row only, and its table of positions has an end.
            self.evidence.append(
                Limit("shapes", [misfit.node.name], f"It does not take {what or step_title(number)}. {cause}")
            )
        else:
            headline = "It cannot go on from the cache that it gave"
            producers = self.decoder.model.graph.producers
            short = [producers[name] for name in self.decoder.miscounted(step.sample, cached) if name in producers][:1]
            cause += "".join(f" The cache from {title(node)} does not hold {cached} tokens." for node in short)
            nodes = tuple(node.name for node in (*short, misfit.node))
            self.evidence.append(Diagnosis("model", "error", nodes, headline, cause, step=number))
        return True

    def _hold_to_one_pass(
        self, decoder: Decoder, run: Runner, tokens: Sequence[int], prompt: int, got: HostArray
    ) -> HostArray | None:
        if len(got) == 1:
            return None
        (whole := Loop(decoder, run)).feed([tokens]) if decoder.takes_many else None
        if not decoder.takes_many or not (outputs := whole.steps[0].outputs):
            why = "The model does not take all the tokens at once, so its cache could not be held to one pass."
            self.evidence.append(Limit("shapes", [], why))
            return None
        logits = outputs[decoder.logits].reshape(-1, got.shape[-1])[-len(got) :].astype(np.float64)
        if len(logits) < len(got):  # It gives the last token's logits alone.
            earlier = []
            for end in range(prompt, len(tokens)):
                (prefix := Loop(decoder, run)).feed([tokens[:end]])
                earlier += prefix.logits or [np.nan * logits]
            logits = np.concatenate([*earlier, logits])
        levels = [logits_db(a, b) for a, b in zip(got, logits, strict=True)]
        self.later.append(Consistency(decoder, self.device).of_the_cache(tokens, prompt, levels))
        if min(levels) >= PLAINLY_SAME_DB and len(got) > 2:
            self.evidence += _appended_at_once(Loop(decoder, run), tokens[:prompt], tokens[prompt:], logits[1:])
        return logits

    def _pad(self, decoder: Decoder, run: Runner, tokens: Sequence[int]) -> None:
        if decoder.capacity is not None and len(tokens) + PADDING >= decoder.capacity:
            return
        batch = padded_batch(decoder, tokens)
        (loop := Loop(decoder, run)).feed(batch.rows, batch.real)
        if self.steps and loop.logits:
            loop.feed(following := loop.logits[0].argmax(axis=-1)[:, None].tolist())
            batch = batch if loop.has_stopped else replace(batch, following=following)
        for row, alike in counterparts(decoder, batch) if loop.logits else ():
            other = _fed(decoder, run, alike)
            pairs = zip(loop.logits, other.logits, strict=False)
            if other.has_stopped or any(logits_db(a[row], b[row]) < PLAINLY_SAME_DB for a, b in pairs):
                count = int(batch.real[row].sum())
                self.later.append(Consistency(decoder, self.device).of_padding(batch, row, alike, count))
        for number, step in enumerate(loop.steps):
            if step.outputs or not self._explain_stop(step, number, 0, "a padded batch"):
                self.trials.append(self._trial(step, number, delivered=step.outputs, is_padded=True))


def _fed(decoder: Decoder, run: Runner, batch: Batch) -> Loop:
    (loop := Loop(batch.decoder_of(decoder), run)).feed(batch.rows, batch.real)
    if batch.following:
        loop.feed(batch.following)
    return loop


def _appended_at_once(loop: Loop, prompt: Sequence[int], more: Sequence[int], want: HostArray) -> Iterator[Evidence]:
    """As a chat's next turn is fed. Many exports are meant for one token at a time, so this is only a note."""
    loop.feed([prompt])
    loop.feed([more])
    if not (outputs := loop.steps[-1].outputs):
        yield Limit("shapes", [], "It does not take several new tokens on top of a cache.")
        return
    got = outputs[loop.decoder.logits].reshape(-1, want.shape[-1]).astype(np.float64)
    if (level := min(map(logits_db, got[::-1], want[::-1]))) < CLOSE_DB:
        headline = f"Several new tokens on top of a cache agree with one pass to only {level:.0f} dB"
        advice = "Feed it one token at a time after the prefill, or look at the causal mask."
        yield Diagnosis("model", "note", (), headline, advice)


def _left_to_itself(loop: Loop, prompt: Prompt, got: HostArray, want: HostArray) -> list[int]:
    ours = got.argmax(axis=-1)
    if (ours[:-1] == want.argmax(axis=-1)[:-1]).all():
        return list(map(int, ours))
    (free := Loop(loop.decoder, loop.run)).feed([prompt.tokens])
    return free.greedily(len(got) - 1)


def plan_decoding(
    decoder: Decoder, request: Request, given: Sequence[Sample], device: Device, opener: Opener
) -> Plan | None:
    """None if nothing was asked for, and the model does not take the inputs that a decoder would."""
    model, options = decoder.model, request.options
    words: Words | None = read_tokenizer(request.tokenizer) if request.tokenizer else None
    prompts = [prompt for sample in given for prompt in prompts_of(decoder, request, sample, words)]
    decoder = replace(decoder, context=prompts[0].context).with_head_size(device)
    original = feeding = None
    if request.against:
        loaded = load_model(request.against)
        if (original := Decoder.of(loaded, state_pairs(loaded, options.decoding.states))) is None:
            raise InputError("wrong_options", f"{model.name} has a cache, but the original, {loaded.name}, has none.")
        original, feeding = replace(original, head_size=decoder.head_size), Feeding(loaded, model, device)
    planning = _Planning(decoder, original, feeding, request, device)
    leaders: list[Loop | None] = [None] * len(prompts)
    if original:
        run = opener(original.model, False)
        leaders = [replace(planning.lead(prompt, run), run=dict) for prompt in prompts]
        del run
    run = opener(model, True)
    for prompt, leader in zip(prompts, leaders, strict=True):
        planning.follow(prompt, run, leader)
    del run
    if (
        not planning.written
        and not (request.inputs or options.decoding)
        and dry_run(device, model.graph, planning.trials[0].sample).misfit
    ):
        return None
    evidence = [*planning.evidence, *(item for items in planning.later for item in items)]
    reference = original.model.name if original else ONE_PASS
    if planning.written:
        evidence.append(generation_of(planning.written, reference, words))
        steps = counted(len(planning.written[0].got) - 1, "step", "steps")
        remark(f"It decoded through its cache: a prefill of {len(prompts[0].tokens)} tokens, and {steps}.")
    is_generated = all(prompt.is_generated for prompt in prompts) or any(p.name not in given[0] for p in decoder.others)
    plan = Plan(model, planning.trials, feeding, is_generated, evidence)
    return with_recordings(
        _with_budget(plan, planning.written if original else [], decoder, request, reference), request
    )


def _with_budget(plan: Plan, written: Sequence[Written], decoder: Decoder, request: Request, reference: str) -> Plan:
    """The classes and their probabilities are judged where the model chooses a token, and not inside the prompt."""
    budget, logits = request.options.budget, decoder.logits
    if not written or (budget.judged and logits not in budget.judged):
        return plan
    maker = (decoder.model.graph.producers[logits].name,)
    evidence = [item for each in written for item in held_to_budget(each, budget, reference, logits, maker)]
    return replace(plan, evidence=[*plan.evidence, *evidence], budget=replace(budget, top_k=None, max_kl=None))
