"""A module as the original of a check. It runs here, and only its recorded tensors go to the child or a server."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from nodewise.engine.errors import InputError
from nodewise.engine.formats.module_recording import ModuleRecording, Run, rows_in, weight_key
from nodewise.engine.report.wording import listed
from nodewise.engine.request import Source
from nodewise.service.api.arguments import Files, Inputs, as_list
from nodewise.service.api.calls import Call
from nodewise.service.api.pytorch.binding import Input, Sample, bind
from nodewise.service.api.pytorch.gradients import recorded_gradients
from nodewise.service.api.pytorch.recorder import Recorder
from nodewise.service.api.pytorch.tensors import is_plain
from nodewise.service.api.pytorch.variations import Resized, pieces, variations, with_telling_values
from nodewise.workers.child import Child
from nodewise.workers.task import Errand, run_errand

TRAINING = "The module is in training mode. It was run in evaluation mode, as an export should be, and left as it was."


def _rows(weight: torch.Tensor) -> torch.Tensor:
    rows = weight.detach().reshape(rows_in(weight.shape), -1).float()
    signs = 1 - 2 * (torch.arange(rows.shape[1], device=rows.device) % 2).float()
    return torch.stack([torch.linalg.vector_norm(rows, dim=1), torch.mv(rows, signs)], dim=1).cpu()


def samples_of(
    child: Child, files: Files, call: Call, given: Inputs, module: torch.nn.Module
) -> tuple[list[Input], list[Sample], list[str]]:
    """The export's inputs, the samples as the module takes them, and remarks on them. The child reads any files."""
    paths = [item for item in as_list(given) if isinstance(item, str | PathLike)]
    objects = [item for item in as_list(given) if not isinstance(item, str | PathLike)]
    if given is not None and call.options.shape:
        raise InputError("wrong_options", "Shapes are for generated inputs. Give shapes or inputs, not both.")
    request = replace(
        call, inputs=() if objects and not paths else files.inputs(None if given is None else paths)
    ).request
    answer = run_errand(child, Errand("sampling:inputs_and_samples", request, (files.folder, given is None)))
    inputs = [Input(*fields) for fields in answer["inputs"]]
    for file in answer["samples"]:
        with np.load(file) as arrays:
            objects.append(dict(arrays))
    if len(objects) == len(inputs) > 1 and all(hasattr(item, "shape") for item in objects):
        objects = [tuple(objects)]  # One tensor for each input.
    return inputs, [part for item in objects for part in pieces(bind(item, module, inputs), inputs)], answer["remarks"]


def _in_words(resized: Resized) -> str:
    return listed([f"{axis} at {new} and not {old}" for axis, (old, new) in resized.items()])


def _record(recorder: Recorder, sample: Sample, resized: Resized, change: str = "") -> Run:
    recorder.run(run := Run({}, change=change or _in_words(resized), resized=resized), sample.arguments)
    if not run.outputs:
        raise ValueError("it returns no tensor")
    run.feeds = {name: recorder.keep(tensor) for name, tensor in sample.feeds.items()}
    return run


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}."


def _at_other_sizes(recorder: Recorder, given: Sample, inputs: Sequence[Input], into: ModuleRecording) -> None:
    """Each free axis gets one other size that the module takes."""
    refused: dict[str, str] = {}
    batches: dict[str, tuple[Resized, Sample]] = {}
    leading = {each.shape[0] for each in inputs if each.shape and len(each.shape) > 1}
    done: set[str] = set()
    for resized, sample in variations(given, inputs):
        if done.isdisjoint(resized):
            try:
                into.runs.append(_record(recorder, sample, resized))
                done.update(resized)
            except Exception as error:  # The module's own limit on sizes.
                refused |= dict.fromkeys(resized, _said(error))
                if leading >= resized.keys():
                    batches = dict.fromkeys(resized, (resized, sample)) | batches
    for resized, sample in [found for axis, found in batches.items() if axis not in done][:1]:
        feeds = {name: recorder.keep(tensor) for name, tensor in sample.feeds.items()}
        into.refused.append(Run(feeds, into.runs[0].calls, change=_in_words(resized), resized=resized))
    if left := [axis for axis in refused if axis not in done]:
        into.untried.append(f"The module takes no other size that was tried for {listed(left)}. {refused[left[0]]}")


def recorded(child: Child, files: Files, call: Call, given: Inputs, module: Any, gradients: bool) -> dict[str, Source]:
    """The companion files that stand for the module."""
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    inputs, samples, remarks = samples_of(child, files, call, given, module)
    recorder, name = Recorder(module), type(module).__name__
    recording = ModuleRecording(name, training=any(each.training for each in module.modules()), remarks=remarks)
    recording.remarks += [TRAINING] * recording.training
    taken = []
    for sample in samples:
        try:
            recording.runs.append(_record(recorder, sample, {}))
            taken.append(sample)
        except Exception as error:
            if given is not None or (not taken and sample is samples[-1]):
                which = "these inputs" if given is not None else "the generated inputs, so give some"
                raise InputError("wrong_input", f"{name} does not run on {which}. {_said(error)}") from error
            recording.untried.append(f"The module does not take one of the generated samples. {_said(error)}")
    _at_other_sizes(recorder, taken[0], inputs, recording)
    if (telling := with_telling_values(taken[0]))[0]:
        with contextlib.suppress(Exception):  # The module may insist on the values that it was given.
            recording.runs.append(_record(recorder, telling[1], {}, f"other values for {listed(telling[0])}"))
    first = {id(each): path for path, each in module.named_modules()}
    recording.modules = {path: first[id(each)] for path, each in module.named_modules(remove_duplicate=False)}
    recording.executed = {file: sorted(lines) for file, lines in recorder.executed.items()}
    for path, weight in module.named_parameters(remove_duplicate=False):
        if is_plain(weight) and weight.is_floating_point() and weight.numel():
            recording.weights[path], recorder.tensors[weight_key(path)] = tuple(weight.shape), _rows(weight)
    source = replace(files.new("module"), name=name)
    save_file(recorder.tensors, source.path, recording.header())
    return {"against": source} | ({"gradients": recorded_gradients(files, module, taken[0])} if gradients else {})
