"""Other ways to write one node. Each gives the same values at every size, or raises Inapplicable."""

from nodewise.engine.repair.editing import Rewrite
from nodewise.engine.repair.rewrites import definitions, integers, layers, recurrent, resize, types, windows

# By what is done to the node, and in the order in which they are tried: the smallest edit first.
REWRITES: dict[str, Rewrite] = {
    "Spelt out the padding of": windows.explicit_pads,
    "Spelt out the axes of": resize.explicit_axes,
    "Made the 8-bit operands unsigned in": integers.unsigned_operands,
    "Put time first in": recurrent.time_first,
    "Moved the padding into a node before": windows.padding_as_node,
    "Moved the cropping into a node after": windows.cropping_as_node,
    "Put the specification's function body in place of": definitions.function_body,
    "Used a wider type in": types.wider_type,
    "Put a form that cannot overflow in place of": definitions.stable_form,
    "Split into its groups": windows.split_groups,
    "Multiplied in int32 in": integers.int32_product,
    "Put a cumulative sum in place of": integers.sum_as_cumulative,
    "Put a Scan in place of the reduction": integers.reduction_as_scan,
    "Put its formula in place of": definitions.formula,
    "Put its definition in place of": layers.definition,
    "Put a Conv in place of": windows.transposed_as_conv,
    "Put a Scan over its equations in place of": recurrent.as_scan,
    "Put weighted Gathers in place of": resize.as_gathers,
    "Put one slice for each tap in place of": windows.tap_by_tap,
}
# These lose digits, so they are tried only where the user has set a budget.
INEXACT: dict[str, Rewrite] = {"Gave up float64 for float32, within your budget, in": types.single_precision}
