"""From pictures to a tensor: by the user's options, else the model's preprocessor, else its framework's custom."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.images.frame import MODES, Frame
from nodewise.engine.formats.limits import MAX_PIXELS, require_count, require_tensor
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.pictures import Picture
from nodewise.engine.formats.preprocessor import FILTERS, Preprocessor, Size
from nodewise.engine.ir.graph import HostArray, Port
from nodewise.engine.ir.precision import is_float
from nodewise.engine.report.remarks import remark
from nodewise.engine.report.wording import counted, listed
from nodewise.engine.request import PREPROCESSOR, ImageOptions

CNTK_PRODUCERS = ("CNTK", "nodewise")


@dataclass(frozen=True)
class Recipe:
    model: Model
    port: Port
    frame: Frame
    options: ImageOptions
    config: Preprocessor | None

    @cached_property
    def _said(self) -> Preprocessor:
        return self.config or Preprocessor()

    @cached_property
    def _is_from_cntk(self) -> bool:
        """CNTK's reader gives blue first, from 0 to 255."""
        return self.model.proto is None or self.model.proto.producer_name in CNTK_PRODUCERS

    @cached_property
    def _is_bgr(self) -> bool:
        if self.options.channel_order:
            return self.options.channel_order == "bgr"
        return self._is_from_cntk if self._said.is_bgr is None else self._said.is_bgr

    @cached_property
    def _arithmetic(self) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
        """Scale, mean and deviation. A model that takes integers does the rest of its preparation itself."""
        takes_floats, options = is_float(self.port.dtype), self.options
        said, order = self._said if takes_floats else Preprocessor(), -1 if self._is_bgr else 1
        scale = options.scale or said.scale or (1 / 255 if takes_floats and not self._is_from_cntk else 1.0)
        mean, std = options.mean or (said.mean or (0.0,))[::order], options.std or (said.std or (1.0,))[::order]
        for what, values in (("mean", mean), ("deviation", std)):
            if len(set(values)) > 1 and len(values) != self.frame.channels:
                channels = counted(self.frame.channels, "channel", "channels")
                problem = f'The images\' {what} has {len(values)} values, but "{self.port.name}" has {channels}'
                raise InputError("wrong_options", f"{problem}.")
        return scale, mean[: len(mean) if len(set(mean)) > 1 else 1], std[: len(std) if len(set(std)) > 1 else 1]

    def sizes(self, given: Size) -> tuple[Size, Size]:
        """What a picture of that size is resized to, and then cropped to. The model's own size has the last word."""
        said, (height, width) = self._said, given
        resized = said.size or given
        if said.shortest_edge:
            resized = _with_edge(given, min(given), said.shortest_edge)
        if said.longest_edge and (max(resized) > said.longest_edge or not said.shortest_edge):
            resized = _with_edge(given, max(given), said.longest_edge)
        cropped = said.crop or resized
        wanted = self.frame.height or cropped[0], self.frame.width or cropped[1]
        if wanted == cropped:
            return resized, cropped
        if said.size or said.crop:  # The same view, at the model's size.
            return (resized[0] * wanted[0] // cropped[0] or 1, resized[1] * wanted[1] // cropped[1] or 1), wanted
        share = max((self.frame.height or 0) / height, (self.frame.width or 0) / width)
        covering = max(round(height * share), 1), max(round(width * share), 1)
        return covering, (self.frame.height or covering[0], self.frame.width or covering[1])

    def tensor(self, pictures: Sequence[Picture], file: str) -> HostArray:
        """The pictures must come to one size."""
        frame, (scale, mean, std) = self.frame, self._arithmetic
        plans = [self.sizes(picture.size()) for picture in pictures]
        height, width = plans[0][1]
        require_tensor(f"Prepared, {file}", (len(pictures), height, width, frame.channels), 8)
        batch, turned = np.empty((len(pictures), height, width, frame.channels)), 0
        for row, (picture, (resized, _)) in enumerate(zip(pictures, plans, strict=True)):
            require_count(f"Resized, {picture.title}", resized[0] * resized[1], MAX_PIXELS, "pixels")
            image, is_turned = picture.upright(MODES[frame.channels])
            top, left = (resized[0] - height) // 2, (resized[1] - width) // 2
            image = image.resize(resized[::-1], self._said.resample).crop((left, top, left + width, top + height))
            batch[row], turned = np.asarray(image).reshape(batch.shape[1:]), turned + is_turned
        if self._is_bgr and frame.channels > 1:
            batch[..., :3] = batch[..., 2::-1].copy()
        batch = (batch * scale - mean) / std
        batch = batch if frame.channels_last else np.moveaxis(batch, -1, 1)
        own = {3: batch.shape[1:], 2: (height, width), 1: (batch[0].size,)}[frame.own_axes]
        steps = "; ".join(self._steps(pictures, plans, turned))
        remark(
            f'For "{self.port.name}", {counted(len(pictures), "image", "images")} of {file}: {steps}. {self._origin()}'
        )
        if self._said.skipped:
            remark(f"{PREPROCESSOR} also asks for {listed(self._said.skipped)}, which was not applied.")
        return np.ascontiguousarray(batch).reshape(*(len(pictures), *[1] * frame.lead)[: frame.lead], *own)

    def _steps(self, pictures: Sequence[Picture], plans: Sequence[tuple[Size, Size]], turned: int) -> Iterator[str]:
        (scale, mean, std), resized = self._arithmetic, {size for size, _ in plans}
        if turned:
            yield f"{turned} turned upright by EXIF" if len(pictures) > 1 else "turned upright by EXIF"
        if any(picture.size() != size for picture, (size, _) in zip(pictures, plans, strict=True)):
            to = _spelt(plans[0][0]) if len(resized) == 1 else f"a shorter side of {min(map(min, resized))}"
            yield f"resized ({FILTERS[self._said.resample]}) to {to}"
        if resized != {plans[0][1]}:
            yield f"cropped at the centre to {_spelt(plans[0][1])}"
        colours = (
            "grey" if self.frame.channels == 1 else ("BGR" if self._is_bgr else "RGB") + "A" * (self.frame.channels > 3)
        )
        yield colours + (", channels last" if self.frame.channels_last else ", channels first") * (colours != "grey")
        yield "values from 0 to 255" if scale == 1 else f"divided by {1 / scale:g}"
        if any(mean):
            yield f"minus the mean {', '.join(f'{value:g}' for value in mean)}"
        if std != (1,):
            yield f"over the deviation {', '.join(f'{value:g}' for value in std)}"

    def _origin(self) -> str:
        if self.config:
            return f"That follows {'the options, and else ' * (self.options != ImageOptions())}{PREPROCESSOR}."
        if self.options != ImageOptions():
            return "That follows the options, and else the defaults."
        return (
            f"These are defaults: if the model expects otherwise, give --image-scale, --image-mean or a {PREPROCESSOR}."
        )


def _with_edge(size: Size, edge: int, wanted: int) -> Size:
    """Rounded down, as transformers does it."""
    return max(size[0] * wanted // edge, 1), max(size[1] * wanted // edge, 1)


def _spelt(size: Size) -> str:
    return f"{size[0]} x {size[1]}"
