"""The samples that the pictures among the user's files make."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.fitting import declared, title_of
from nodewise.engine.feeds.images.frame import frame_of
from nodewise.engine.feeds.images.recipe import Recipe
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.pictures import Picture, Pictures
from nodewise.engine.formats.preprocessor import Size, read_preprocessor
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import Port, lengths_key
from nodewise.engine.report.remarks import remark
from nodewise.engine.request import PREPROCESSOR, ImageOptions


def with_pictures_prepared(model: Model, given: Mapping[str, Stored], options: ImageOptions) -> list[dict[str, Stored]]:
    """One sample, unless its pictures keep different sizes: then there is one for each size."""
    ports, samples = {port.name: port for port in model.graph.inputs}, [dict(given)]
    for name, stored in given.items():
        if not isinstance(stored.values, Pictures):
            continue
        recipe = _recipe(model, ports[name], stored, options)
        batches = _batches(recipe, stored.values.items)
        lengths = [lengths_key(name)] if recipe.frame.lead == 2 and lengths_key(name) in ports else []
        if len(batches) > 1 and set(given) - {name, *lengths}:
            problem = f"The images of {stored.file} do not make one batch for {title_of(model.graph, name)}"
            raise InputError("wrong_shape", f"{problem}, so the other inputs cannot be matched with them.")
        if len(batches) > 1:
            remark(f"The images of {stored.file} do not make one batch, so they are {len(batches)} samples.")
        samples = [
            samples[0]
            | {name: Stored(recipe.tensor(batch, stored.file), stored.file, typed=False, remark=stored.remark)}
            | {key: Stored(np.ones(len(batch), np.int64), stored.file) for key in lengths}
            for batch in batches
        ]
    return samples


def _recipe(model: Model, port: Port, stored: Stored, options: ImageOptions) -> Recipe:
    if (frame := frame_of(model, port)) is None:
        takes = f"{model.name} takes {title_of(model.graph, port.name)} as {declared(port)}"
        raise InputError(
            "wrong_shape", f"{takes}, which is no image of 1, 3 or 4 channels, so {stored.file} does not fit."
        )
    config = None if model.preprocessor is None else read_preprocessor(model.preprocessor, PREPROCESSOR)
    return Recipe(model, port, frame, options, config)


def _batches(recipe: Recipe, pictures: Sequence[Picture]) -> list[Sequence[Picture]]:
    if not recipe.frame.lead:
        return [[picture] for picture in pictures]
    by_size: dict[Size, list[Picture]] = defaultdict(list)
    for picture in pictures:
        by_size[recipe.sizes(picture.size())[1]].append(picture)
    return list(by_size.values())
