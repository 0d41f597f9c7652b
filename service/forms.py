"""The upload page's form. Its fields follow from COMPANIONS and JobOptions, and it becomes the form of the API."""

import json
import shlex
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin

import typer
from fastapi import HTTPException
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import FormData

from nodewise.engine.errors import InputError
from nodewise.engine.request import COMPANIONS
from nodewise.service.backend import JobForm, parse_options
from nodewise.service.cli.flags import DEFAULTS, FLAGS, TYPES, Flags, job_options, with_flags
from nodewise.workers.jobs import Order, Upload
from nodewise.workers.options import JobOptions, first_problem

ROLES = ("model", "inputs", *COMPANIONS)
TEXTS = ("options", "label", "series", "webhook_url")
KEPT, OPTION = "kept.", "option."  # How the names of the page's own fields begin.
ROLE_WORDS = {
    "model": ("Model", "Drop an ONNX or CNTK model here, with its inputs if you like. Zip one that has external data."),
    "inputs": ("Inputs", "Tensors, such as an .npz keyed by input name, or images. With none, inputs are generated."),
    "against": ("Original", "The model that this one was exported, optimised or quantised from."),
    "expected": ("Recorded tensors", "What another runtime gave for these inputs."),
    "trace": ("Trace", "The tensors that your runtime dumped, to be judged in place of ours."),
    "baseline": ("Baseline", "An earlier report, as JSON. Only what is new or worse then fails."),
    "gradients": ("Gradients", "What a backward pass gave for these inputs, keyed NAME.grad."),
    "output_gradients": ("Output gradients", "The outputs' weights in that backward pass."),
}
BUDGET = ("min_snr", "top_k", "rtol", "atol")
OPTION_TITLES = {"min_snr": "Least SNR (dB)", "top_k": "Same best classes", "rtol": "rtol", "atol": "atol"}


@dataclass(frozen=True)
class Field:
    name: str
    title: str
    hint: str
    choices: tuple[str, ...] = ()
    default: object = ""


def _plain(name: str) -> str:
    return name.replace("_", " ").capitalize()


def role_title(role: str) -> str:
    return ROLE_WORDS[role][0] if role in ROLE_WORDS else _plain(role)


def _file_field(role: str) -> Field:
    described = JobForm.__annotations__[role].__metadata__[-1].description
    return Field(role, role_title(role), ROLE_WORDS[role][1] if role in ROLE_WORDS else described)


def _option_field(name: str) -> Field:
    title, hint = OPTION_TITLES.get(name) or _plain(name), FLAGS[name].settings["help"]
    return Field(name, title, hint, () if name in BUDGET else get_args(TYPES[name]), DEFAULTS[name] or "")


FILE_FIELDS = {role: _file_field(role) for role in ROLES}
# The budget, and every option that is a choice among words. The others are written as on the command line.
OPTION_FIELDS = [_option_field(name) for name in (*BUDGET, *(n for n in TYPES if get_origin(TYPES[n]) is Literal))]


def chosen(options: JobOptions) -> dict[str, Any]:
    """Those that are not the default, as JSON has them."""
    return dict(TypeAdapter(JobOptions).dump_python(options, mode="json", exclude_defaults=True))


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        if isinstance(value, dict):
            value = [f"{key}={'x'.join(map(str, v)) if isinstance(v, list) else v}" for key, v in value.items()]
        words += [word for each in (value if isinstance(value, list) else [value]) for word in (f"--{flag}", str(each))]
    return shlex.join(words)


@cache
def _flag_parser() -> Any:
    def options(*, flags: Flags) -> None:
        """Only its parser is used."""

    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(with_flags()(options))
    return typer.main.get_command(app)


def other_flags() -> list[tuple[str, str]]:
    """What the Options field takes that has no field of its own, each with its help."""
    own = {field.name for field in OPTION_FIELDS}
    return [
        (" ".join([*flag.opts, *flag.secondary_opts, flag.metavar or ""]).strip(), flag.help)
        for flag in _flag_parser().params
        if flag.name not in own
    ]


def _written(text: str) -> JobOptions:
    if not text.strip().startswith("-"):
        return parse_options(text)
    try:
        return job_options(_flag_parser().make_context("options", shlex.split(text)).params)
    except (typer.TyperException, InputError, ValueError) as error:
        problem = error.format_message() if hasattr(error, "format_message") else str(error)
        raise HTTPException(422, f"options: {problem.removesuffix('.')}.") from error


def _options(form: FormData) -> str:
    options = chosen(_written(_text(form, "options")))
    for field in OPTION_FIELDS:
        if not (text := _text(form, OPTION + field.name).strip()):
            continue
        try:
            filled = chosen(TypeAdapter(JobOptions).validate_python({field.name: text}))
        except ValidationError as error:
            raise HTTPException(422, f"{OPTION}{field.name}: {first_problem(error)[1]}.") from error
        if any(options.setdefault(name, value) != value for name, value in filled.items()):
            raise HTTPException(422, f"{OPTION}{field.name}: The Options field gives it another value.")
    return json.dumps(options)


def _text(form: FormData, name: str) -> str:
    if not isinstance(text := form.get(name, ""), str):
        raise HTTPException(422, f"{name}: It must be text, not a file.")
    return text


def job_form(form: FormData) -> JobForm:
    """A file that is chosen takes the place of the one that was kept. Chosen inputs join those that are kept."""
    known = {
        *ROLES,
        *TEXTS,
        *(KEPT + role for role in ROLES),
        *(OPTION + f.name for f in OPTION_FIELDS),
        "once",
        "from",
    }
    for name in form:
        if name not in known:
            raise HTTPException(422, f"{name}: There is no such field.")
        if not name.endswith("inputs") and len(form.getlist(name)) > 1:
            raise HTTPException(422, f"{name}: It was given more than once.")
    files: dict[str, Any] = {}
    for role in ROLES:
        new = [file for file in form.getlist(role) if (file if isinstance(file, str) else file.filename or file.size)]
        given = [*form.getlist(KEPT + role), *new]
        files[role] = given if role == "inputs" else given[-1] if given else ""
    texts = {name: _text(form, name) for name in TEXTS} | {"options": _options(form)}
    try:
        for name, text in texts.items():
            TypeAdapter(JobForm.__annotations__[name]).validate_python(text)
    except ValidationError as error:
        raise HTTPException(422, f"{name}: {first_problem(error)[1]}.") from error
    files.update(texts)
    return JobForm(**files)


def uploads_of(order: Order) -> dict[str, list[Upload]]:
    return {"model": [order.model], "inputs": order.inputs} | {role: [u] for role, u in order.companions.items()}


def values_of(order: Order) -> dict[str, str]:
    """The form as it stands to run this again. The webhook is left out: whoever waited for it has had it."""
    options = chosen(order.options)
    fields = {OPTION + field.name: str(options.pop(field.name, field.default)) for field in OPTION_FIELDS}
    return fields | {"options": as_flags(options), "label": order.label or "", "series": order.series or ""}
