"""What is known of the providers that compile parts of a graph. For any other, the user states the precision."""

from collections.abc import Mapping

from nodewise.engine.deployment import FloatFormat

ON = ("1", "true")
# An option, the values that turn it on, and what the provider may then compute in. The narrowest comes first.
NARROWING: tuple[tuple[str, tuple[str, ...], FloatFormat], ...] = (
    ("trt_bf16_enable", ON, "bfloat16"),
    ("migraphx_bf16_enable", ON, "bfloat16"),
    ("trt_fp16_enable", ON, "float16"),
    ("migraphx_fp16_enable", ON, "float16"),
    ("precision", ("fp16",), "float16"),  # OpenVINO's.
)
# No option of these providers makes them compute in true float32.
AT_BEST: dict[str, FloatFormat] = {"TensorrtExecutionProvider": "tf32", "NvTensorRTRTXExecutionProvider": "tf32"}


def _narrowing(options: Mapping[str, str]) -> dict[str, FloatFormat]:
    return {key: precision for key, values, precision in NARROWING if options.get(key, "").lower() in values}


def without_narrowing(options: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in options.items() if key not in _narrowing(options)}


def precision_under(provider: str, options: Mapping[str, str]) -> FloatFormat | None:
    return next(iter(_narrowing(options).values()), AT_BEST.get(provider))
