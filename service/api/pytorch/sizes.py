"""Samples at other sizes, made of the user's own values."""

from collections.abc import Iterator, Sequence

import torch

from nodewise.service.api.pytorch.binding import Input, Sample

Resized = dict[str, tuple[int, int]]  # By free axis: from, to.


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


def _other_sizes(size: int) -> list[int]:
    """A smaller one is cheaper, and within any limit of the module's. But 1 would show little, since it broadcasts."""
    return [size + 1, 2 * size] if size <= 2 else [size - 1, 2 * size] if size < 8 else [size * 3 // 4 | 1, size // 2]


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    """Repeats have their values moved along, so that no two rows are equal."""
    copies = [tensor.roll(n, -1) if tensor.ndim > axis + 1 else tensor for n in range(-(-size // tensor.shape[axis]))]
    return torch.cat(copies, axis).narrow(axis, 0, size).contiguous()


def variations(sample: Sample, inputs: Sequence[Input]) -> Iterator[tuple[Resized, Sample]]:
    """All free axes at once, and then fewer. Axes of one size change alike, since they may have to agree."""
    axes = _axes(sample, inputs)
    sizes = {name: sample.feeds[places[0][0]].shape[places[0][1]] for name, places in axes.items()}
    alike = [[name for name in axes if sizes[name] == size] for size in dict.fromkeys(sizes.values())]
    leading = [name for name, places in axes.items() if places[0][1] == 0]
    for group in dict.fromkeys(map(tuple, [axes, leading, *alike, *([name] for name in axes)])):
        for choice in range(2) if group else ():
            resized, feeds = (
                {name: (sizes[name], _other_sizes(sizes[name])[choice]) for name in group},
                {**sample.feeds},
            )
            for name, (_, size) in resized.items():
                for holder, axis in axes[name]:
                    feeds[holder] = _resized(feeds[holder], axis, size)
            yield resized, sample.with_feeds(feeds)
