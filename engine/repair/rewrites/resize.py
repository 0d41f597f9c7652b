"""Resize."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from nodewise.engine.repair.editing import Builder, Operand, attributes_of, inputs_of
from nodewise.engine.repair.facts import require

CROP = "tf_crop_and_resize"


def _operands(b: Builder, node: onnx.NodeProto) -> tuple[list[str], list[int], dict[str, Any]]:
    """The inputs, with an empty one left out, then the axes, and the attributes."""
    require(node.op_type == "Resize" and b.facts.opset >= 11)
    given, rank = attributes_of(node), len(b.facts.shape(node.input[0]))
    require(given.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    inputs = ["" if name in b.facts.stored and not b.facts.constant(name).size else name for name in inputs_of(node, 4)]
    return inputs, [axis % rank for axis in given.get("axes", range(rank))], given


def explicit_axes(b: Builder, node: onnx.NodeProto) -> list[str]:
    (x, roi, scales, sizes), axes, given = _operands(b, node)
    require("axes" in given)
    rank = len(b.facts.shape(x))

    def whole(name: str, defaults: list[int], places: list[int]) -> Operand:
        if name not in b.facts.stored:
            return name and b("ScatterElements", b.like(name, defaults), places, name)
        values = np.array(defaults, b.facts.dtype(name))
        values[places] = b.facts.constant(name)
        return values

    region = whole(roi, [0] * rank + [1] * rank, axes + [rank + axis for axis in axes])
    counts = sizes and b("ScatterElements", b("Shape", x), axes, sizes)
    return b.again(node, [x, region, whole(scales, [1] * rank, axes), counts], axes=None)


def _sources(b: Builder, mode: str, size: str, count: str, scale: str, region: list[str]) -> str:
    """Where each element of the result lies on the input's axis, in float64."""
    zero, half, one = (b.constant(value, np.float64) for value in (0, 0.5, 1))
    places, last, several = b("Range", zero, count, one), b("Sub", size, one), b("Greater", count, one)
    if mode == "asymmetric":
        return b("Div", places, scale)
    if mode in ("align_corners", CROP):
        start, end = region or (zero, one)
        step = b("Div", b("Mul", b("Mul", places, b("Sub", end, start)), last), b("Sub", count, one))
        alone = b("Mul", b("Mul", b("Add", start, end), half), last) if mode == CROP else zero
        return b("Where", several, b("Add", b("Mul", start, last), step), alone)
    require(mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"))
    centred = b("Sub", b("Div", b("Add", places, half), scale), half)
    if mode == "half_pixel_symmetric":
        return b("Add", centred, b("Mul", b("Sub", size, b("Div", count, scale)), half))
    return b("Where", several, centred, zero) if mode == "pytorch_half_pixel" else centred


def _taps(b: Builder, sources: str, given: dict[str, Any]) -> list[tuple[str, str]]:
    """The places that are read, each with its weight. The nearest has none."""

    def number(value: float) -> str:
        return b.constant(value, np.float64)

    def polynomial(x: str, *coefficients: float) -> str:
        total = number(coefficients[0])
        for coefficient in coefficients[1:]:
            total = b("Add", b("Mul", total, x), number(coefficient))
        return total

    if (mode := given.get("mode", "nearest")) == "nearest":
        rounding = given.get("nearest_mode", "round_prefer_floor")
        op, shift = {"floor": ("Floor", 0), "ceil": ("Ceil", 0), "round_prefer_ceil": ("Floor", 0.5)}.get(
            rounding, ("Ceil", -0.5)
        )
        return [(b(op, b("Add", sources, number(shift))), "")]
    a, below = given.get("cubic_coeff_a", -0.75), b("Floor", sources)
    near, far = ((-1.0, 1.0), ()) if mode == "linear" else ((a + 2, -(a + 3), 0, 1), (a, -5 * a, 8 * a, -4 * a))
    shapes = {0: near, 1: near} | ({-1: far, 2: far} if far else {})
    places = {offset: b("Add", below, number(offset)) for offset in shapes}
    return [(places[n], polynomial(b("Abs", b("Sub", sources, places[n])), *shape)) for n, shape in shapes.items()]


def _is_left_alone(b: Builder, inputs: list[str], axis: int, place: int, count: int) -> bool:
    x, roi, scales, sizes = inputs
    if any(name and name not in b.facts.stored for name in (roi, scales, sizes)):
        return False
    is_whole = not roi or b.facts.constant(roi)[[place, count + place]].tolist() == [0, 1]
    return is_whole and bool(b.facts.constant(sizes or scales)[place] == (b.facts.shape(x)[axis] if sizes else 1))


def as_gathers(b: Builder, node: onnx.NodeProto) -> list[str]:
    (x, roi, scales, sizes), axes, given = _operands(b, node)
    mode, dtype = given.get("coordinate_transformation_mode", "half_pixel"), b.facts.dtype(x)
    require(not given.get("antialias") and (dtype.kind == "f" or given.get("mode", "nearest") == "nearest"))
    y, roi, zero, outside = x, roi if mode == CROP else "", b.constant(0, np.float64), []

    def picked(name: str, place: int, kind: type = np.float64) -> str:
        return b.cast(b("Gather", name, place), kind)

    for place, axis in enumerate(axes):
        if _is_left_alone(b, [x, roi, scales, sizes], axis, place, len(axes)):
            continue
        size = picked(b("Shape", x), axis)
        if sizes:
            scale = b("Div", count := picked(sizes, place), size)
        else:  # The product is a float32, as in ONNX's shape inference.
            product = b("Mul", b.cast(size, np.float32), picked(scales, place, np.float32))
            scale, count = picked(scales, place), b.cast(b("Floor", product), np.float64)
        region = [picked(roi, place), picked(roi, len(axes) + place)] if roi else []
        sources, last = _sources(b, mode, size, count, scale, region), b("Sub", size, b.constant(1, np.float64))
        along = [-1, *[1] * (len(b.facts.shape(x)) - axis - 1)]

        def is_outside(places: str, last: str = last) -> str:
            return b("Or", b("Less", places, zero), b("Greater", places, last))

        taps = _taps(b, sources, given)
        taps = _inside_only(b, taps, is_outside) if given.get("exclude_outside") and len(taps) > 1 else taps
        terms = []
        for places, weight in taps:
            term = b("Gather", y, b.cast(b("Min", b("Max", places, zero), last), np.int64), axis=axis)
            terms.append(b("Mul", term, b("Reshape", b.cast(weight, dtype), along)) if weight else term)
        y = b("Sum", *terms) if terms[1:] else terms[0]
        outside += [b("Reshape", is_outside(sources), along)] if mode == CROP else []
    for mask in outside:
        y = b("Where", mask, b.like(x, given.get("extrapolation_value", 0.0)), y)
    return [y]


def _inside_only(b: Builder, taps: list[tuple[str, str]], is_outside: Callable[[str], str]) -> list[tuple[str, str]]:
    weights = [b("Where", is_outside(places), b.constant(0, np.float64), weight) for places, weight in taps]
    total = b("Sum", *weights)
    return [(places, b("Div", weight, total)) for (places, _), weight in zip(taps, weights, strict=True)]
