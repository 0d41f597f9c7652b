"""A decoder's loop, as a program that deploys it would write it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nodewise.engine.arrays.mapped import spilled
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.decoder import Decoder, Progress
from nodewise.engine.ir.graph import HostArray, Sample
from nodewise.engine.runtimes.protocol import Crash

Runner = Callable[[Sample], Mapping[str, HostArray]]
KEPT_BYTES = 16 << 20  # A step that gives more is kept in a file.


@dataclass(frozen=True)
class Step:
    sample: Sample
    outputs: Mapping[str, HostArray] | None  # None if the run did not get through.


@dataclass
class Loop:
    """One batch. It stops for good at a run that fails."""

    decoder: Decoder
    run: Runner
    steps: list[Step] = field(default_factory=list)  # One for each call of `feed`.
    logits: list[HostArray] = field(default_factory=list)  # For each, [batch, vocabulary] at the last token.
    progress: Progress | None = None

    @property
    def has_stopped(self) -> bool:
        return len(self.logits) < len(self.steps)

    def feed(self, tokens: Sequence[Sequence[int]], real: HostArray | None = None) -> None:
        if self.has_stopped:
            return
        # A model that takes one token at a time gets a prompt that way, and only the last of those runs is kept.
        for part in [tokens] if self.decoder.takes_many else [[[token]] for token in tokens[0]]:
            sample, mask = self.decoder.feeds(part, self.progress, real)
            try:
                outputs = kept(self.run(sample))
            except (Crash, InputError, Unsupported):
                self.steps.append(Step(sample, None))
                return
            self.progress = self.decoder.after(sample, mask, outputs, self.progress is None)
        self.steps.append(Step(sample, outputs))
        logits = outputs[self.decoder.logits]
        self.logits.append(logits.reshape(len(tokens), -1, logits.shape[-1])[:, -1].astype(np.float64))

    def best(self) -> int:
        return int(self.logits[-1][0].argmax())

    def greedily(self, count: int) -> list[int]:
        """Takes that many more steps, and gives the token chosen before each and after the last."""
        chosen = []
        while not self.has_stopped:
            chosen.append(self.best())
            if len(chosen) > count:
                break
            self.feed([chosen[-1:]])
        return chosen


def kept(outputs: Mapping[str, HostArray]) -> dict[str, HostArray]:
    """Copies, which hold none of a session's memory."""
    arrays = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray)}
    filled = {name: array for name, array in arrays.items() if array.size and array.dtype.kind in "biuf"}
    in_a_file = spilled(filled) if sum(array.nbytes for array in filled.values()) > KEPT_BYTES else {}
    return {**outputs, **{name: array.copy() for name, array in arrays.items() if name not in in_a_file}, **in_a_file}
