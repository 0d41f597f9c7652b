"""Einstein summation."""

import math
import string
from collections.abc import Sequence

from nodewise.engine.ir.values import Array, ArrayModule
from nodewise.engine.ops.bounds import dot_bound, summed, unless_overflow, within_float64
from nodewise.engine.ops.registry import Result, op


def _spelled_out(equation: str, operands: Sequence[Array]) -> tuple[list[str], str]:
    """The operands' labels and the output's, with letters in place of an ellipsis."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ValueError(f'"{equation}" has {len(terms)} terms for {len(operands)} operands')
    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(*hidden, 0)]
    if not arrow:
        output = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", spare)


def _length(terms: Sequence[str], output: str, operands: Sequence[Array]) -> int:
    """The additions on the way to one element, when operands are joined in turn and a label summed at its last use."""
    sizes: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(term, x.shape, strict=True)}
    done = (set(term) - set(output).union(*terms[index + 1 :]) for index, term in enumerate(terms))
    return sum(math.prod(sizes[label] for label in labels) for labels in done)


@op("Einsum", since=12)
def einsum(xp: ArrayModule, *operands: Array, equation: str) -> Result:
    terms, output = _spelled_out(equation, operands)

    def contract(*arrays: Array) -> Array:
        return xp.asarray(xp.einsum(f"{','.join(terms)}->{output}", *arrays, optimize=len(arrays) > 1))

    y = contract(*operands).astype(operands[0].dtype, copy=False)
    if y.dtype.kind != "f":
        return unless_overflow(xp, y, lambda: contract(*(x.astype(xp.float64) for x in operands)))
    count = _length(terms, output, operands)
    if len(operands) > 1:
        result = Result(y, dot_bound(y, lambda: contract(*map(abs, operands)), count))
    else:
        result = Result(y) if count == 1 else summed(y, lambda: contract(abs(operands[0])), count)
    return within_float64(xp, result, *operands)
