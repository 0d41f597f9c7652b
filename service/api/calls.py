"""The three things that nodewise does with files. The command and the Python functions both come here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nodewise.engine.errors import InputError
from nodewise.engine.request import Request, Source
from nodewise.service.api.checked import Checked
from nodewise.service.api.used_files import used_files
from nodewise.service.terminal import Show
from nodewise.workers.child import Child
from nodewise.workers.options import JobOptions
from nodewise.workers.task import Errand, run_errand

IMAGE_OPTIONS = ("image_scale", "image_mean", "image_std", "channel_order")
RUN_OPTIONS = ("outputs", "no_time_axis", *IMAGE_OPTIONS, "device")
CONVERT_OPTIONS = ("outputs", "no_time_axis", *IMAGE_OPTIONS, "opset")


@dataclass(frozen=True)
class Call:
    model: Source
    inputs: tuple[Source, ...]
    options: JobOptions
    companions: dict[str, Source] = field(default_factory=dict)
    runtime_python: str | None = None

    @property
    def request(self) -> Request:
        return Request(self.model, self.inputs, options=self.options.for_engine(self.runtime_python), **self.companions)

    @property
    def sources(self) -> list[Source]:
        return [self.model, *self.inputs, *self.companions.values()]


def require_writable(outputs: Iterable[Path | None], read: Iterable[Source]) -> None:
    """Refuse before the work, not after it, and never write over a file that the call reads."""
    paths, sources = list(filter(None, outputs)), list(read)
    taken = {source.path.resolve() for source in sources}
    there = list(filter(os.path.isfile, paths))
    used = [file for source in sources if there for file in used_files(source) if os.path.isfile(file)]  # noqa: PTH113
    taken |= {path.resolve() for path in there if any(map(path.samefile, used))}
    for path in paths:
        if path.resolve() in taken and not path.is_char_device():
            raise InputError("unwritable", f"Cannot write {path}: the command already uses that file.")
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InputError("unwritable", f"Cannot write {path}: {cause}.")
        taken.add(path.resolve())


@dataclass(frozen=True)
class Destination:
    """Where a check runs, and what its job is given there."""

    server: str | None = None
    label: str | None = None
    webhook_url: str | None = None
    series: str | None = None


def with_tokenizer(call: Call) -> Call:
    """Hugging Face keeps the models in a folder `onnx` beside it."""
    if call.options.prompt is None or "tokenizer" in call.companions:
        return call
    models = (source.path.absolute() for source in (call.model, call.companions.get("against")) if source)
    places = (folder / "tokenizer.json" for path in models for folder in (path, path.parent, path.parent.parent))
    found = next(filter(os.path.isfile, places), None)
    return replace(call, companions={**call.companions, "tokenizer": Source.local(found)}) if found else call


def check(child: Child, call: Call, where: Destination, bundle: Path | None, show: Show) -> Checked:
    if bundle and bundle.exists() and not bundle.is_dir():
        raise InputError("unwritable", f"Cannot write into {bundle}: it is no folder.")
    call = with_tokenizer(call)
    if where.server is not None:
        if call.runtime_python:
            raise InputError("wrong_options", "A server has its own interpreters. Pick one with --runtime-version.")
        from nodewise.service.api.remote import check_on_server

        about = {"label": where.label, "series": where.series, "webhook_url": where.webhook_url}
        return check_on_server(where.server, call.request, call.options, about, bundle, show)
    if where.label or where.series or where.webhook_url:
        raise InputError("wrong_options", "--label, --series and --webhook-url are for a server. Add --server URL.")
    from nodewise.service.api.local import check_here

    return check_here(child, call.request, call.options.runtime_version, bundle, show)


def run(child: Child, call: Call, output: Path, all_nodes: bool) -> list[str]:
    """Gives what the user is to be told, as does `convert`."""
    require_writable([output], call.sources)
    return list(run_errand(child, Errand("run:run", call.request, (output, all_nodes))))


def convert(child: Child, call: Call, output: Path, names: Path | None, test_data: Path | None) -> list[str]:
    require_writable([output, names], call.sources)
    if call.inputs and not test_data:
        raise InputError("wrong_options", "convert reads INPUTS only to write test data. Add --test-data DIR.")
    return list(run_errand(child, Errand("convert:convert", call.request, (output, names, test_data))))
