"""Samples at other sizes or with other values, made of the user's own values."""

from collections.abc import Iterator, Sequence

import torch

from nodewise.service.api.pytorch.binding import Input, Sample

Resized = dict[str, tuple[int, int]]  # By free axis: from, to.
SMALL = 1 << 12  # Elements.


def pieces(sample: Sample, inputs: Sequence[Input]) -> list[Sample]:
    """A model with a fixed batch size takes a larger batch piece by piece."""
    fed = [each for each in inputs if each.shape and each.name in sample.feeds and sample.feeds[each.name].ndim]
    sizes, counts = {each.shape[0] for each in fed if each.shape}, {len(sample.feeds[each.name]) for each in fed}
    if len(sizes) != 1 or len(counts) != 1:
        return [sample]
    size, count = sizes.pop(), counts.pop()
    if isinstance(size, str) or not 0 < size < count or count % size:
        return [sample]
    return [
        sample.with_feeds(sample.feeds | {each.name: sample.feeds[each.name][start : start + size] for each in fed})
        for start in range(0, count, size)
    ]


def _axes(sample: Sample, inputs: Sequence[Input]) -> dict[str, list[tuple[str, int]]]:
    """Each free axis, with its places in the inputs."""
    axes: dict[str, list[tuple[str, int]]] = {}
    for each in inputs:
        tensor = sample.feeds.get(each.name)
        if tensor is not None and each.shape and len(each.shape) == tensor.ndim:
            for axis, size in enumerate(each.shape):
                if isinstance(size, str) and tensor.shape[axis]:
                    axes.setdefault(size if size.strip("?") else f"{each.name}[{axis}]", []).append((each.name, axis))
    return axes


def _other_sizes(size: int, is_small: bool) -> list[int]:
    """A slice or a loop that has its end baked in is right for any smaller size, so the larger come first."""
    return [
        2 * size + 1 if is_small and size <= 16 else size + 1 + size // 16,
        2 * size,
        max(size - 1, 2) if size != 2 else 1,
    ]


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeats have their values moved along, so that no two rows are equal."""
    copies = [tensor.roll(n, -1) if tensor.ndim > axis + 1 else tensor for n in range(-(-size // tensor.shape[axis]))]
    return torch.cat(copies, axis).narrow(axis, 0, size).contiguous()


def variations(sample: Sample, inputs: Sequence[Input]) -> Iterator[tuple[Resized, Sample]]:
    """All free axes at once, and then fewer. Axes of one size change alike, since they may have to agree."""
    axes, is_small = _axes(sample, inputs), all(tensor.numel() <= SMALL for tensor in sample.feeds.values())
    sizes = {name: sample.feeds[places[0][0]].shape[places[0][1]] for name, places in axes.items()}
    alike = [[name for name in axes if sizes[name] == size] for size in dict.fromkeys(sizes.values())]
    leading = [name for name, places in axes.items() if places[0][1] == 0]
    for group in dict.fromkeys(map(tuple, [axes, leading, *alike, *([name] for name in axes)])):
        for choice in range(3) if group else ():
            resized, feeds = (
                {name: (sizes[name], _other_sizes(sizes[name], is_small)[choice]) for name in group},
                {**sample.feeds},
            )
            for name, (_, size) in resized.items():
                for holder, axis in axes[name]:
                    feeds[holder] = _resized(feeds[holder], axis, size)
            yield resized, sample.with_feeds(feeds)


def with_telling_values(sample: Sample) -> tuple[list[str], Sample]:
    """Zeros reach no weight, and two equal inputs do not show which is which. Gives the names of those it changed."""
    random, feeds, changed = torch.Generator().manual_seed(0), dict[str, torch.Tensor](), []
    for name, tensor in sample.feeds.items():
        is_twin = any(other.dtype == tensor.dtype and torch.equal(other, tensor) for other in feeds.values())
        feeds[name] = tensor
        if tensor.is_floating_point() and tensor.numel() > 1 and not tensor.any():
            feeds[name] = (torch.randn(tensor.shape, generator=random) / 4).to(tensor)
        elif is_twin and tensor.is_floating_point() and tensor.numel() > 1:
            feeds[name] = tensor.roll(len(feeds) - 1, -1)
        changed += [name] * (not torch.equal(feeds[name], tensor) and feeds[name] is not tensor)
    return changed, sample.with_feeds(feeds)
