"""The convolutions that onnxruntime's optimiser writes for `prefer_nhwc`. Their weights keep the standard layout."""

from typing import Any

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops import fusion
from nodewise.engine.ops.registry import Call, Result, op

DOMAIN = "com.ms.internal.nhwc"


@op("Conv", domain=DOMAIN)
@op("ConvTranspose", domain=DOMAIN)
def convolution(xp: ArrayModule, x: Array, *weights: Array, call: Call, **geometry: Any) -> Result:
    y = fusion.standard(xp, call, call.node.op, xp.moveaxis(x, -1, 1), *weights, **geometry)
    return fusion.moved(xp, y, lambda values: xp.moveaxis(values, 1, -1))
