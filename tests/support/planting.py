"""Tracing a model, and planting an error in the trace."""

from dataclasses import replace

import numpy as np

from nodewise.engine.checks.fast_path import fast_check
from nodewise.engine.checks.kernels import check_node
from nodewise.engine.compare.reducer import reducer_for
from nodewise.engine.runtimes.onnxruntime.runtime import OnnxRuntime
from nodewise.engine.runtimes.trace import Tracer


def tracer_of(model, device, runtime=None):
    return Tracer(model.proto, model.graph, device, runtime or OnnxRuntime.beside(device))


def trace_of(model, sample, device, runtime=None):
    return tracer_of(model, device, runtime).trace(sample)


def check_both_ways(node, trace, tracer=None):
    """The full check's judgement. The quick check must give the same one, or none."""
    full, quick = check_node(node, trace, tracer), fast_check(node, trace, reducer_for(trace.device.xp))()
    assert quick in (None, full), f"the quick check says {quick}, and the full one {full}"
    return full


def judge_planted(node, trace, share, seed=0, tracer=None):
    """Judge a node after one element of its result was moved by that share of the result's largest value."""
    trace = trace.rounded or trace
    values = trace.on_host(node.outputs[0]).copy()
    flat = values.reshape(-1)
    flat[np.random.default_rng(seed).integers(flat.size)] += share * np.abs(flat).max()
    return check_both_ways(node, replace(trace, arrays={**trace.arrays, node.outputs[0]: values}), tracer)
