"""Convolutions and pools."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import onnx

from nodewise.engine.repair.editing import Builder, Operand, attributes_of, inputs_of
from nodewise.engine.repair.facts import require

POOLS = ("MaxPool", "AveragePool", "LpPool")
WEIGHTS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}  # Their place among the inputs.
Pads = tuple[Operand, Operand]  # Before and after each spatial axis.


@dataclass(frozen=True)
class Windows:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    auto_pad: str

    @classmethod
    def of(cls, b: Builder, node: onnx.NodeProto) -> "Windows":
        given = attributes_of(node)
        kernel = given.get("kernel_shape") or b.facts.fixed(node.input[WEIGHTS[node.op_type]], slice(2, None))
        ones, auto_pad = [1] * len(kernel), given.get("auto_pad", "NOTSET")
        pads = given.get("pads") if auto_pad == "NOTSET" else None
        return cls(
            kernel, given.get("strides", ones), given.get("dilations", ones), pads or [0, 0] * len(ones), auto_pad
        )

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")


def explicit_pads(b: Builder, node: onnx.NodeProto) -> list[str]:
    """With a stride, SAME padding depends on the size, which must then be fixed."""
    require(node.op_type in (*POOLS, "Conv", "ConvInteger", "QLinearConv"))
    windows = Windows.of(b, node)
    require(windows.auto_pad != "NOTSET")
    total = np.zeros(len(windows.kernel), int)
    if windows.is_same:
        sizes = b.facts.fixed(node.input[0], slice(2, None)) if max(windows.strides) > 1 else windows.strides
        total = np.maximum(np.array(windows.spans) - 1 - (np.array(sizes) - 1) % windows.strides, 0)
    before = (total + (windows.auto_pad == "SAME_LOWER")) // 2
    return b.again(node, auto_pad=None, ceil_mode=None, pads=[*before.tolist(), *(total - before).tolist()])


def _at_least_zero(b: Builder, x: str) -> str:
    return b("Div", b("Add", x, b("Abs", x)), 2)  # Max takes integers only from opset 12.


def _spatial_sizes(b: Builder, x: str, windows: Windows) -> str:
    return b("Gather", b("Shape", x), list(range(2, 2 + len(windows.kernel))))


def _padding(b: Builder, node: onnx.NodeProto, windows: Windows) -> tuple[Pads, Pads | None]:
    """The node's own padding, and that which ceil_mode adds behind it."""
    rank, sizes = len(windows.kernel), _spatial_sizes(b, node.input[0], windows)
    if windows.is_same:
        rest = b("Mod", b("Sub", sizes, 1), windows.strides)
        total = _at_least_zero(b, b("Sub", [span - 1 for span in windows.spans], rest))
        half = b("Div", b("Add", total, int(windows.auto_pad == "SAME_LOWER")), 2)
        return (half, b("Sub", total, half)), None
    before, after = np.array(windows.pads[:rank], np.int64), np.array(windows.pads[rank:], np.int64)
    if not attributes_of(node).get("ceil_mode") or windows.auto_pad == "VALID":
        return (before, after), None
    last_start = b("Add", sizes, before + after - windows.spans)
    extra = b("Mod", b("Neg", last_start), windows.strides)
    starts_inside = b("Less", b("Add", last_start, extra), b("Add", sizes, before))
    return (before, after), ([0] * rank, b("Where", starts_inside, extra, b("Sub", extra, windows.strides)))


def _padded(b: Builder, x: str, pads: Pads | None, value: str) -> str:
    require(b.facts.opset >= 11)
    return b("Pad", x, b.joined([0, 0], pads[0], [0, 0], pads[1]), value) if pads else x


def _unpadded_form(b: Builder, node: onnx.NodeProto, apply: "functools.partial[str]") -> list[str]:
    """`apply` does the node's work on a tensor that needs no padding. A mean is a quotient of two of those."""
    x, windows = node.input[0], Windows.of(b, node)
    (own, extra), dtype = _padding(b, node, windows), b.facts.dtype(x)
    lowest = np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf
    filler = b.like(x, lowest if node.op_type == "MaxPool" else 0)
    y = apply(_padded(b, _padded(b, x, own, filler), extra, filler))
    if node.op_type != "AveragePool":
        return [y]
    ones = b("Expand", b.like(x, 1), b.joined([1, 1], _spatial_sizes(b, x, windows)))
    counted = _padded(b, ones, own, b.like(x, attributes_of(node).get("count_include_pad", 0)))
    return [b("Div", y, apply(_padded(b, counted, extra, filler)))]


def _without_padding(b: Builder, node: onnx.NodeProto, x: str) -> str:
    return b.again(node, [x, *node.input[1:]], auto_pad=None, pads=None, ceil_mode=None)[0]


def padding_as_node(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type in (*POOLS, "Conv") and len(node.output) == 1)
    return _unpadded_form(b, node, functools.partial(_without_padding, b, node))


def _with_bias(b: Builder, y: str, bias: str, rank: int) -> str:
    return b("Add", y, b("Reshape", bias, [-1, *[1] * rank])) if bias else y


def _over_taps(b: Builder, node: onnx.NodeProto, x: str) -> str:
    windows, given = Windows.of(b, node), attributes_of(node)
    rank, terms = len(windows.kernel), []
    for tap in itertools.product(*map(range, windows.kernel)):
        starts = [place * dilation for place, dilation in zip(tap, windows.dilations, strict=True)]
        ends = [start + 1 - span or 2**62 for start, span in zip(starts, windows.spans, strict=True)]
        terms.append(b("Slice", x, starts, ends, list(range(2, 2 + rank)), windows.strides))
    if node.op_type == "MaxPool":
        return b("Max", *terms)
    if node.op_type == "AveragePool":
        return b("Sum", *terms)
    if node.op_type == "LpPool":
        powers = (b("Pow", b("Abs", term), b.like(node.input[0], given.get("p", 2))) for term in terms)
        return b("Pow", b("Sum", *powers), b.like(node.input[0], 1 / given.get("p", 2)))
    (maps, channels), groups = b.facts.fixed(node.input[1], slice(2)), given.get("group", 1)
    stacked = b.joined(*(b("Unsqueeze", term, axes=[2]) for term in terms), axis=2)
    columns = b("Reshape", stacked, [0, groups, channels * len(terms), -1])
    y = b("MatMul", b("Reshape", node.input[1], [groups, maps // groups, -1]), columns)
    y = b("Reshape", y, b.joined([0, maps], _spatial_sizes(b, terms[0], windows)))
    return _with_bias(b, y, inputs_of(node, 3)[2], rank)


def tap_by_tap(b: Builder, node: onnx.NodeProto) -> list[str]:
    """It needs no kernel for windows at all."""
    require(node.op_type in (*POOLS, "Conv") and len(node.output) == 1 and math.prod(Windows.of(b, node).kernel) <= 128)
    return _unpadded_form(b, node, functools.partial(_over_taps, b, node))


def cropping_as_node(b: Builder, node: onnx.NodeProto) -> list[str]:
    require(node.op_type == "ConvTranspose")
    return _cropped(
        b, node, b.again(node, node.input[:2], auto_pad=None, pads=None, output_padding=None, output_shape=None)[0]
    )


def transposed_as_conv(b: Builder, node: onnx.NodeProto) -> list[str]:
    """Zeros go between the input's elements, and the kernel is turned round."""
    require(node.op_type == "ConvTranspose" and b.facts.opset >= 11)
    (x, w), windows, groups = node.input[:2], Windows.of(b, node), attributes_of(node).get("group", 1)
    (channels, maps), rank = b.facts.fixed(w, slice(2)), len(windows.kernel)
    gaps = [0, 0, *(gap for stride in windows.strides for gap in (0, stride - 1))]
    spread = b("Pad", b("Unsqueeze", x, axes=list(range(3, 3 + 2 * rank, 2))), [0] * len(gaps) + gaps)
    spread = b("Reshape", spread, b.joined([0, 0], b("Mul", _spatial_sizes(b, x, windows), windows.strides)))
    ends = [span - stride for span, stride in zip(windows.spans, windows.strides, strict=True)]
    spread = _padded(b, spread, ([span - 1 for span in windows.spans], ends), b.like(x, 0))
    swapped = b("Transpose", b("Reshape", w, [groups, channels // groups, maps, -1]), perm=[0, 2, 1, 3])
    turned = b("Gather", swapped, list(reversed(range(math.prod(windows.kernel)))), axis=3)
    kernel = b("Reshape", turned, [groups * maps, channels // groups, *windows.kernel])
    return _cropped(b, node, b("Conv", spread, kernel, dilations=windows.dilations, group=groups))


def _cropped(b: Builder, node: onnx.NodeProto, y: str) -> list[str]:
    """`y` is all that a ConvTranspose's windows reach. Pad cuts or lengthens that."""
    (x, _, bias), windows, given = inputs_of(node, 3), Windows.of(b, node), attributes_of(node)
    rank = len(windows.kernel)
    added = np.array(given.get("output_padding", [0] * rank), np.int64)
    before: Operand = windows.pads[:rank]
    after: Operand = windows.pads[rank:]
    if windows.is_same or "output_shape" in given:
        wanted = given.get("output_shape", [])[-rank:] or b("Mul", _spatial_sizes(b, x, windows), windows.strides)
        total = b("Sub", b("Add", _spatial_sizes(b, y, windows), added), wanted)
        twice = b("Add", total, int(windows.auto_pad != "SAME_UPPER"))
        before = b("Div", b("Sub", twice, b("Mod", twice, 2)), 2)  # Div alone would round a negative one up.
        after = b("Sub", total, before)
    return [_with_bias(b, _padded(b, y, (b("Neg", before), b("Sub", added, after)), b.like(x, 0)), bias, rank)]


def split_groups(b: Builder, node: onnx.NodeProto) -> list[str]:
    groups = attributes_of(node).get("group", 1)
    require(node.op_type in ("Conv", "ConvTranspose") and 1 < groups <= 64)
    count = {"num_outputs": groups} if b.facts.opset >= 18 else {}
    given = [(name, axis) for name, axis in zip(node.input, (1, 0, 0), strict=False) if name]
    parts = [b.many(groups, "Split", name, axis=axis, **count) for name, axis in given]
    return [b.joined(*(b.again(node, inputs, group=None)[0] for inputs in zip(*parts, strict=True)), axis=1)]
