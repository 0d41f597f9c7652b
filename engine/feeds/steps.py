"""Sequences in a file, for a CNTK model that has lost its time axis."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nodewise.engine.arrays.sequences import inside
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.stored import Stored
from nodewise.engine.ir.graph import lengths_key
from nodewise.engine.report.remarks import remark


def steps_as_samples(model: Model, group: Sequence[Stored]) -> list[Stored]:
    """A tensor that has lengths beside it is a batch of sequences, and each of its steps becomes a sample."""
    keys = {key for uid in model.timeless for key in (uid, model.graph.labels.get(uid, uid))}
    arrays = {stored.name: stored.values for stored in group if isinstance(stored.values, np.ndarray)}
    sequences = {key for key in keys if key in arrays and lengths_key(key) in arrays}
    samples = {}
    for key in sequences:
        array, lengths = arrays[key], arrays[lengths_key(key)]
        is_counts = lengths.dtype.kind in "iu" and array.ndim > 1 and lengths.shape == array.shape[:1]
        if not is_counts or np.any((lengths < 0) | (lengths > array.shape[1])):
            raise InputError("wrong_shape", f'In {group[0].file}, "{lengths_key(key)}" does not suit "{key}".')
        samples[key] = array[inside(np, lengths, array.shape[1])]
        remark(f"{group[0].file} holds sequences, so each step was taken as a sample.")
    spent = set(map(lengths_key, sequences))
    return [replace(s, values=samples[s.name]) if s.name in samples else s for s in group if s.name not in spent]
