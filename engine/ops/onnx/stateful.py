"""Linear attention and causal convolution: sequence layers that carry a state of fixed size between calls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nodewise.engine.errors import Unsupported
from nodewise.engine.ir.precision import Precision, precision_of
from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion, kernels
from nodewise.engine.ops.attention import split_heads
from nodewise.engine.ops.bounds import ARITHMETIC, LIBRARY, QUOTIENT, dot_bound, summed
from nodewise.engine.ops.registry import Call, Result, op

# For each update rule: whether the state decays, and whether an update first takes out what the key recalls.
RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


@dataclass(frozen=True)
class Recurrence:
    """Sequences are [time, batch, head, ...], with keys as columns and values as rows. A state is keys by values."""

    xp: ArrayModule
    initial: Array
    keys: Array
    values: Array
    retention: Array | None
    rates: Array | None

    def steps(self) -> Iterator[tuple[Array, Array, Array]]:
        """For each token: the decayed state, the row that is written, and the new state."""
        state = self.initial
        for t in range(self.keys.shape[0]):
            key, written = self.keys[t], self.values[t]
            decayed = state if self.retention is None else self.retention[t] * state
            if self.rates is not None:
                written = self.rates[t] * (written - self.xp.matmul(self.xp.swapaxes(key, -1, -2), decayed))
            state = decayed + key * written
            yield decayed, written, state

    def errors(self, unit: float) -> Iterator[Array]:
        """For each token, a bound on the norm of the error in each column of the state.

        Element by element a bound would grow exponentially under the delta rule, which in norm is a contraction.
        """
        xp, walk = self.xp, 4 + 2 * math.sqrt(self.initial.shape[-2])
        leaning = mixed = xp.zeros(())
        for t, (decayed, written, state) in enumerate(self.steps()):
            key, size = kernels.norm(xp, self.keys[t], -2), kernels.norm(xp, decayed, -2)
            growth, fresh = 1.0, ARITHMETIC * (2 * key * abs(written) + kernels.norm(xp, state, -2))
            if self.retention is not None:
                leaning = leaning * (growth := self.retention[t].max(axis=-2, keepdims=True))
                mixed, fresh = mixed * growth, fresh + LIBRARY * size
            if self.rates is not None:
                growth = xp.maximum(abs(1 - self.rates[t] * key * key), 1.0)
                # The roundings of successive recalls have mixed signs, and add like a random walk.
                leaning, mixed = (
                    leaning * growth,
                    xp.hypot(mixed * growth, walk * abs(self.rates[t]) * key * key * size),
                )
            leaning = leaning + fresh
            yield unit * (leaning + mixed)


def _by_time(xp: ArrayModule, x: Array, heads: int, repeats: int = 1) -> Array:
    """From [batch, time, head * feature] to [time, batch, head, feature], with each head repeated."""
    return xp.repeat(split_heads(xp, Result(x), heads).value, repeats, axis=1).transpose(2, 0, 1, 3)


def _stacked(xp: ArrayModule, steps: list[Array], shape: tuple[int, ...]) -> Array:
    return xp.stack(steps, axis=1) if steps else xp.zeros((shape[0], 0, *shape[1:]))


def _read_out(recurrence: Recurrence, queries: Array, scale: float, unit: float, keep: bool) -> list[Result]:
    """The outputs, the last state and, with `keep`, every state. Queries are [time, batch, head, reader, key]."""
    xp, last = recurrence.xp, recurrence.initial
    batch, heads, width, columns = last.shape
    outputs, sizes, states = [], [], []
    for t, (_, _, last) in enumerate(recurrence.steps()):
        outputs.append(scale * xp.matmul(queries[t], last))
        sizes.append(kernels.norm(xp, last, -2))
        states.extend([last] if keep else [])
    y, row = _stacked(xp, outputs, (*queries.shape[1:-1], columns)), (batch, heads, 1, columns)
    kept = _stacked(xp, states, last.shape)

    def errors() -> Array:
        return _stacked(xp, list(recurrence.errors(unit)), row)

    def bound(p: Precision) -> Array:
        reach = abs(scale) * xp.swapaxes(kernels.norm(xp, queries, -1), 0, 1)
        own = dot_bound(y, lambda: reach * _stacked(xp, sizes, row), width)(p)
        return own + reach * errors() + (QUOTIENT * p.unit) * abs(y)

    packed = batch, queries.shape[0], heads * queries.shape[3] * columns
    return [
        kernels.rearranged(Result(y, bound), lambda values: values.reshape(packed)),
        Result(last, lambda p: errors()[:, -1:].sum(axis=1) + (ARITHMETIC * p.unit) * abs(last)),
        Result(kept, lambda p: errors() + (ARITHMETIC * p.unit) * abs(kept)),
    ]


@op("LinearAttention", since=27)
@op("LinearAttention", domain="com.microsoft")
def linear_attention(
    xp: ArrayModule,
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    call: Call,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Result]:
    if state_window:
        raise Unsupported("The engine's LinearAttention keeps no window of states.")
    if RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ValueError(f'the update rule "{update_rule}" does not go with the decay and beta that are given')
    heads, width = v_num_heads or kv_num_heads, query.shape[-1] // q_num_heads
    key_heads = key.shape[-1] // width
    q = _by_time(xp, query, q_num_heads, max(heads // q_num_heads, 1))
    k, v = _by_time(xp, key, key_heads, heads // key_heads), _by_time(xp, value, heads)
    recurrence = Recurrence(
        xp,
        xp.zeros((query.shape[0], heads, width, v.shape[-1])) if past is None else past,
        k[..., None],
        v[..., None, :],
        None if decay is None else xp.exp(_by_time(xp, decay, heads))[..., None],
        None if beta is None else _by_time(xp, beta, beta.shape[-1])[..., None],
    )
    queries = q.reshape(*q.shape[:2], heads, q.shape[2] // heads, width)
    unit = precision_of(np.dtype(np.float32)).unit  # The recurrence runs in float32 whatever the inputs' type.
    y, *states = _read_out(recurrence, queries, scale or 1 / math.sqrt(width), unit, any(call.node.outputs[2:]))
    return [y, *(replace(state, dtype=call.types[0 if past is None else 3]) for state in states)]


@op("CausalConvWithState", since=27)
@op("CausalConvWithState", domain="com.microsoft")
def causal_conv_with_state(
    xp: ArrayModule,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Result, Array]:
    if ndim != 1 or channels_last or state_window:
        raise Unsupported("The engine's CausalConvWithState has one spatial axis, channels first, and one state.")
    length, taps = x.shape[2], weight.shape[2]
    history = xp.concatenate([xp.zeros((*x.shape[:2], (taps - 1) * dilation)) if past is None else past, x], axis=2)

    def terms() -> Iterator[Array]:
        yield from (weight[:, :, j] * history[:, :, j * dilation : j * dilation + length] for j in range(taps))
        yield from () if bias is None else (bias[:, None],)

    y = summed(sum(terms()), lambda: sum(map(abs, terms())), taps + 1)
    return y if activation == "none" else fusion.swish(xp, y), history[:, :, length:]
