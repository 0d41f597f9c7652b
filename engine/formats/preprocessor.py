"""How a model's pictures are to be prepared, from Hugging Face's preprocessor_config.json."""

import json
import math
from dataclasses import dataclass
from typing import Any

from nodewise.engine.errors import InputError

BILINEAR = 2
FILTERS = ("nearest", "Lanczos", "bilinear", "bicubic", "box", "Hamming")  # By Pillow's numbers, which the file uses.
APPLIED = ("resize", "center_crop", "rescale", "normalize", "convert_rgb", "flip_channel_order", "flip_channels")
FOR_LABELS = ("reduce_labels", "convert_annotations")
# These change the pixels without a `do_` switch.
OTHER_STEPS = ("keep_aspect_ratio", "size_divisor", "rescale_offset", "include_top")
CONVNEXT_WARPS_FROM, LEVIT_MARGIN = 384, 256 / 224

Size = tuple[int, int]  # Height and width.


@dataclass(frozen=True)
class Preprocessor:
    """What is None is not said."""

    size: Size | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    crop: Size | None = None
    resample: int = BILINEAR
    scale: float | None = None
    mean: tuple[float, ...] | None = None  # For red, green and blue.
    std: tuple[float, ...] | None = None
    is_bgr: bool | None = None
    skipped: tuple[str, ...] = ()  # Steps that the file asks for, and that are not taken.


def read_preprocessor(data: bytes, title: str) -> Preprocessor:
    try:
        config = json.loads(data)
        if not isinstance(config, dict):
            raise ValueError("it is no JSON object")
        return _preprocessor({key: value for key, value in config.items() if value is not None})
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError("wrong_options", f"Cannot read {title}: {str(error).rstrip('.')}.") from error


def _preprocessor(config: dict[str, Any]) -> Preprocessor:
    resample = config.get("resample", BILINEAR)
    if type(resample) is not int or not 0 <= resample < len(FILTERS):
        raise ValueError('"resample" is none of Pillow\'s filters')
    normalises = config.get("do_normalize", "image_mean" in config and not _kind(config).startswith("mobilevit"))
    mean, std = (_numbers(config, key) if normalises else None for key in ("image_mean", "image_std"))
    if std and not all(std):
        raise ValueError('"image_std" holds a zero')
    asked = [key for key, value in config.items() if value and (key.startswith("do_") or key in OTHER_STEPS)]
    return Preprocessor(
        **_geometry(config),
        resample=resample,
        scale=(_numbers(config, "rescale_factor") or [1 / 255])[0] if config.get("do_rescale", True) else 1.0,
        mean=mean,
        std=std,
        is_bgr=bool(config.get("do_flip_channel_order", config.get("do_flip_channels"))),
        skipped=tuple(key for key in asked if key.removeprefix("do_") not in (*APPLIED, *FOR_LABELS)),
    )


def _kind(config: dict[str, Any]) -> str:
    return str(config.get("image_processor_type", config.get("feature_extractor_type", ""))).lower()


def _geometry(config: dict[str, Any]) -> dict[str, Any]:
    size = config.get("size") if config.get("do_resize", True) else None
    crop = _size(config["crop_size"]) if "crop_size" in config and config.get("do_center_crop", True) else None
    kind = _kind(config)
    if isinstance(size, int):  # Older files give one number, which is a square or an edge by the kind of model.
        is_edge = (crop or "crop_pct" in config or "max_size" in config) and not kind.startswith(("deit", "beit"))
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")} if is_edge else size
    if kind.startswith("perceiver") and crop and size:
        raise ValueError("Perceiver's processor crops before it resizes, which is not done here. Give tensors")
    if not isinstance(size, dict) or "height" in size:
        return {"size": None if size is None else _size(size), "crop": crop}
    shortest, longest = (size.get(key) and _length(size[key]) for key in ("shortest_edge", "longest_edge"))
    if not (shortest or longest):
        raise ValueError('"size" has neither a height and a width nor an edge')
    if shortest and kind.startswith("levit"):
        shortest = int(LEVIT_MARGIN * shortest)
    if shortest and (share := _numbers(config, "crop_pct")):
        if shortest >= CONVNEXT_WARPS_FROM:
            return {"size": (shortest, shortest)}
        if share[0] <= 0:
            raise ValueError('"crop_pct" is not above 0')
        return {"shortest_edge": _length(int(shortest / share[0])), "crop": crop or (shortest, shortest)}
    return {"shortest_edge": shortest, "longest_edge": longest, "crop": crop}


def _size(given: Any) -> Size:
    sides = [given.get("height"), given.get("width")] if isinstance(given, dict) else given
    height, width = map(_length, sides if isinstance(sides, list) else [sides, sides])
    return height, width


def _length(given: object) -> int:
    if type(given) is not int or not 0 < given < 2**31:
        raise ValueError(f"{str(given)[:30]} is no size in pixels")
    return given


def _numbers(config: dict[str, Any], key: str) -> tuple[float, ...] | None:
    if key not in config:
        return None
    values = config[key] if isinstance(config[key], list) else [config[key]]
    if not values or not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise ValueError(f'"{key}" is neither a number nor a list of numbers')
    return tuple(map(float, values))
