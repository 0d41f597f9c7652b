"""Making CuPy read subnormal float32 numbers as they are.

It compiles every kernel with -ftz=true, under which even a cast to float64 turns them into zero. The engine would then
blame onnxruntime for a right Log of a tiny probability. CuPy has no setting for it, so this reaches into its compiler.
"""

from functools import cache
from typing import Any

FLUSH = "-ftz=true"


class _Options(tuple[str, ...]):
    """CuPy adds the flag to a kernel's options first, and then makes the key of its kernel cache from them."""

    def __add__(self, more: Any) -> Any:
        return tuple(option for option in (*self, *more) if option != FLUSH)


@cache
def keep_subnormals() -> None:
    """To be called before CuPy's first kernel."""
    from cupy.cuda import compiler

    usual = compiler._compile_with_cache_cuda

    def exact(source: str, options: tuple[str, ...], *others: Any, **named: Any) -> Any:
        return usual(source, _Options(options), *others, **named)

    compiler._compile_with_cache_cuda = exact
