"""The cost of decoding. MODELS/decoder holds model.onnx, its tokenizer.json, and its copies q4.onnx and f16.onnx."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx

from tests.benchmark.timing import check, medians, row, table
from tests.support.decoders import grouped

PROMPT = "--prompt", "The capital of France is"


def seeded(path):
    """1.5 billion parameters in float32, shaped like a small Qwen."""

    def weight(*shape, seed=0):
        return np.random.default_rng(seed).standard_normal(shape, "float32")

    proto = grouped(layers=30, width=1536, words=151936, inner=8960, weight=weight)
    onnx.save(proto, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def decoders(models, scratch, repeats):
    original = models / "decoder" / "model.onnx"
    table("Check", "Time", "Beside", "Times as long")
    steps, prefill = medians(repeats, *(check(original, *PROMPT, "--steps", count) for count in ("16", "0")))
    row("A prefill and 16 steps, beside the prefill", steps, prefill, f"{steps.seconds / prefill.seconds:.1f}")
    pairs = (check(original.with_name(name), *PROMPT, "--against", original) for name in ("f16.onnx", "q4.onnx"))
    half, four = medians(repeats, *pairs)
    row("A float16 pair, beside a 4-bit pair", half, four, f"{half.seconds / four.seconds:.1f}")


def large_decoder(models, scratch, repeats):
    with ProcessPoolExecutor(1) as apart:  # Linux counts a process's peak memory towards that of its children.
        path = apart.submit(seeded, scratch / "large.onnx").result()
    found, size = check(path)(), (scratch / "large.onnx.data").stat().st_size / 1e9
    table("Weights", "Resident memory", "Share", "Time")
    row(f"{size:.1f} GB", f"{found.gigabytes:.1f} GB", f"{found.gigabytes / size:.2f}", f"{found.seconds:.0f} s")
