"""What a decoder starts from: prompts as token ids, and the inputs that stay the same in every step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.decoder import CONTEXT_LENGTH, MASKS, Decoder
from nodewise.engine.feeds.generated.candidates import Candidates
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Sample
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import listed
from nodewise.engine.request import Request, Source

GENERATED_TOKENS, USUAL_VOCABULARY = 7, 100


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    context: Sample
    is_generated: bool


@dataclass(frozen=True)
class Words:
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]


def read_tokenizer(source: Source) -> Words:
    from tokenizers import Tokenizer

    with source.open() as file:
        data = file.read()
    try:
        tokenizer = Tokenizer.from_str(data.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing more particular.
        raise InputError("unreadable", f"{source.name} is no tokenizer.json: {error}.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return Words(lambda text: list(tokenizer.encode(text).ids), lambda ids: str(tokenizer.decode(list(ids), False)))


def read_partly(model: Model, sources: Sequence[Source]) -> list[Sample]:
    """Every input is optional."""
    optional = {port.name: np.zeros(()) for port in model.graph.inputs}
    lenient = replace(model, graph=replace(model.graph, constants={**optional, **model.graph.constants}))
    return read_samples(lenient, sources) if sources else [{}]


def _context(decoder: Decoder, given: Sample, seed: int) -> Sample:
    lacking = [port for port in decoder.others if port.name not in given]
    if not lacking:
        return {}
    graph = replace(decoder.model.graph, inputs=tuple(decoder.others))
    shapes = {port.name: given[port.name].shape for port in decoder.others if port.name in given}
    candidates = Candidates(replace(decoder.model, graph=graph), seed, shapes)
    sizes = {number: CONTEXT_LENGTH for number, axis in enumerate(candidates.axes) if not axis.is_batch}
    made = candidates.sample(candidates.first.resized(sizes))
    remark(f"Generated with seed {seed}, for want of a value: {listed([port.name for port in lacking])}.")
    return {port.name: np.ones_like(made[port.name]) if "mask" in port.name else made[port.name] for port in lacking}


def prompts_of(decoder: Decoder, request: Request, given: Sample, words: Words | None) -> list[Prompt]:
    """Each row of the given tokens is a prompt."""
    options, name = request.options, decoder.tokens.name
    if options.decoding.prompt is not None and name in given:
        raise InputError("wrong_options", f'Give a prompt or "{name}", not both.')
    if options.decoding.prompt is not None:
        if words is None:
            raise InputError("missing_input", "A prompt needs the model's tokenizer.json. Give it as the tokenizer.")
        rows = [words.encode(options.decoding.prompt)]
    elif name in given:
        mask = given.get(decoder.parts[MASKS[0]].name) if MASKS[0] in decoder.parts else None
        real = mask != 0 if mask is not None and mask.shape == given[name].shape else np.ones(given[name].shape, bool)
        rows = [row[kept].tolist() for row, kept in zip(given[name], real, strict=True)]
    else:
        most = decoder.vocabulary or USUAL_VOCABULARY
        rows = [np.random.default_rng(options.seed).integers(most, size=GENERATED_TOKENS).tolist()]
        remark(f"No prompt was given, so {GENERATED_TOKENS} tokens were drawn with seed {options.seed}.")
    if not rows or not all(rows):
        raise InputError("missing_input", "The prompt has no tokens.")
    if decoder.vocabulary and (beyond := [t for row in rows for t in row if not 0 <= t < decoder.vocabulary]):
        problem = f"The prompt has the token {beyond[0]}, but {decoder.model.name} knows {decoder.vocabulary}"
        raise InputError("wrong_input", f"{problem}. The tokenizer may be another model's.")
    own = {port.name: given[port.name] for port in decoder.others if port.name in given}
    prompts, is_generated = [], options.decoding.prompt is None and name not in given
    for number, row in enumerate(rows):
        part = {key: x[number : number + 1] if x.shape[:1] == (len(rows),) else x for key, x in own.items()}
        prompts.append(Prompt(row, part | _context(decoder, part, options.seed), is_generated))
    return prompts
