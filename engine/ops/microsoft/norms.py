"""Normalisations that are fused with the sum before them, or the gate after them."""

from dataclasses import replace

import numpy as np

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion, kernels
from nodewise.engine.ops.attention import rows_of
from nodewise.engine.ops.moments import Moments
from nodewise.engine.ops.registry import Result, op

DOMAIN = "com.microsoft"
FLOAT32 = np.dtype(np.float32)


def _skip_norm(
    xp: ArrayModule, total: Result, gamma: Array, beta: Array | None, epsilon: float, centred: bool
) -> tuple[Result, ...]:
    moments = Moments(xp, total, (-1,), epsilon, centred, one_pass_on_cuda=centred)
    mean = moments.mean_result() if centred else Result(xp.zeros_like(moments.variance))
    statistics = (replace(statistic, dtype=FLOAT32) for statistic in (mean, moments.gain_result()))
    return moments.normalised(gamma, beta), *statistics, total


@op("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    xp: ArrayModule,
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Result, ...]:
    return _skip_norm(xp, fusion.add(x, skip, bias), gamma, beta, epsilon, centred=True)


@op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_normalization(
    xp: ArrayModule, x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Result, ...]:
    return _skip_norm(xp, fusion.add(x, skip, bias), gamma, None, epsilon, centred=False)


@op("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    xp: ArrayModule,
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Result, Array, Result]:
    total = fusion.add(
        rows_of(words, ids),
        rows_of(positions, xp.arange(ids.shape[1]) if position_ids is None else position_ids),
        None if segments is None or segment_ids is None else rows_of(segments, segment_ids),
    )
    lengths = xp.zeros(ids.shape[0]) if mask is None else (mask != 0).sum(axis=1)
    y = Moments(xp, total, (-1,), epsilon, one_pass_on_cuda=True).normalised(gamma, beta)
    return y, lengths.astype(xp.int32), total


@op("GatedRMSNorm", domain=DOMAIN)
def gated_rms_norm(
    xp: ArrayModule, x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5
) -> Result:
    y = Moments(xp, Result(x.reshape(-1, scale.size)), (-1,), epsilon, centred=False).normalised(scale)
    opening = kernels.sigmoid(xp, gate) if activation == "sigmoid" else fusion.swish(xp, Result(gate))
    return fusion.multiply(fusion.moved(xp, y, lambda rows: rows.reshape(x.shape)), opening)


@op("BranchwiseRMSNorm", domain=DOMAIN)
def branchwise_rms_norm(
    xp: ArrayModule, x: Array, scale: Array | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Result:
    branches = x.reshape(*x.shape[:-1], num_branches, x.shape[-1] // num_branches) if num_branches else x
    gains = 1.0 if scale is None else scale.reshape(-1, branches.shape[-1])
    y = Moments(xp, Result(branches), (-1,), epsilon, centred=False).normalised(gains)
    return fusion.moved(xp, y, lambda values: values.reshape(x.shape))
