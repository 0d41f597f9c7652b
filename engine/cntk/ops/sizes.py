"""Static sizes that are not known until the model runs. The converter meets them, and the evaluator never does."""


class Free(int):
    """An unknown size. It equals only itself, counts as larger than any real size, and makes any result unknown."""

    def __new__(cls) -> "Free":
        return super().__new__(cls, 2**40)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return "free"

    def _scaled(self, other: int) -> "Free":
        return self if other == 1 else Free()

    def _moved(self, other: int) -> "Free":
        return self if other == 0 else Free()

    __mul__ = __rmul__ = __floordiv__ = _scaled
    __add__ = __radd__ = __sub__ = _moved


def agree(a: int, b: int) -> bool:
    """Whether two sizes can be the same."""
    return isinstance(a, Free) or isinstance(b, Free) or a == b
