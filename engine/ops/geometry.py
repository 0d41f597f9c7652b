"""Where a sliding window stands along one axis. ONNX and CNTK differ only in how they arrive at it."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Window:
    """`count` positions, `stride` apart, over `size` cells. The first starts `before` cells ahead of the data.

    `before` and `after` are negative where cells at that end are never read. A transposed convolution has the
    window of the convolution that leads from its output to its input.
    """

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    count: int

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ValueError(f"a window of {self.span} cells does not fit an axis of {self.size}")

    @property
    def span(self) -> int:
        return span_of(self.kernel, self.dilation)

    @property
    def reach(self) -> int:
        """The cells from the start of the first position to the end of the last."""
        return (self.count - 1) * self.stride + self.span

    @property
    def after(self) -> int:
        return self.reach - self.before - self.size

    def tap(self, index: int) -> slice:
        """The cells of the padded axis that one kernel element meets."""
        first = index * self.dilation
        return slice(first, first + (self.count - 1) * self.stride + 1, self.stride)


def span_of(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def padded(size: int, kernel: int, stride: int, dilation: int, before: int, after: int, ceil: bool = False) -> Window:
    """Explicit padding. With `ceil`, a last position that overhangs the padding is kept."""
    room = size + before + after - span_of(kernel, dilation)
    return Window(size, kernel, stride, dilation, before, (-(-room // stride) if ceil else room // stride) + 1)


def same(size: int, kernel: int, stride: int, dilation: int, upper: bool) -> Window:
    """ONNX's SAME_UPPER and SAME_LOWER: an odd cell of padding goes after, or before."""
    count = -(-size // stride)
    padding = max((count - 1) * stride + span_of(kernel, dilation) - size, 0)
    return Window(size, kernel, stride, dilation, padding // 2 if upper else padding - padding // 2, count)


def skipping(window: Window, upper: bool) -> Window:
    """A SAME window whose stride leaves cells to spare, with half of them skipped at the start as negative padding."""
    spare = max(-window.after, 0)
    return replace(window, before=-((spare if upper else spare - 1) // 2)) if spare else window


def centred(size: int, kernel: int, stride: int, dilation: int) -> Window:
    """CNTK's automatic padding: the positions' centres are spread evenly over the data."""
    count = -(-size // stride)
    spare = size - 1 - (count - 1) * stride
    return Window(size, kernel, stride, dilation, (span_of(kernel, dilation) - 1) // 2 - spare // 2, count)
