"""The fields of JobOptions as a command's flags, and what was given for those as JobOptions."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_origin, get_type_hints

from typer import Option

from nodewise.engine.errors import InputError
from nodewise.workers.options import Flag, JobOptions, first_problem, unlisted

Command = Callable[..., None]
Flags = dict[str, Any]  # As the parser gives them, by the field's name.
TYPES = get_type_hints(JobOptions)
DEFAULTS = vars(JobOptions())
FLAGS: dict[str, Flag] = {name: JobOptions.__annotations__[name].__metadata__[-1] for name in DEFAULTS}


def _parameter(name: str) -> inspect.Parameter:
    flag, repeatable = FLAGS[name], get_origin(TYPES[name]) in (tuple, dict)
    given_as = list[str] | None if repeatable else flag.given_as or TYPES[name]
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeatable else DEFAULTS[name],
        annotation=Annotated[given_as, Option(*[_spelt(name)] * name.startswith("no_"), **flag.settings)],
    )


def with_flags(*names: str) -> Callable[[Command], Command]:
    """The parser sees these options, by default all, in place of the keyword `flags`, in which they then arrive."""
    names = names or tuple(FLAGS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(**given: object) -> None:
            flags = {name: given.pop(name) for name in names}
            command(**given, flags=flags)

        parameters = [
            parameter
            for own in inspect.signature(command).parameters.values()
            for parameter in (map(_parameter, names) if own.name == "flags" else [own])
        ]
        vars(gathering)["__signature__"] = inspect.Signature(parameters)
        gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathering

    return decorate


def _spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _entries(name: str, texts: list[str]) -> dict[str, Any]:
    pairs, form = [text.rpartition("=") for text in texts], FLAGS[name].settings["metavar"]
    if wrong := [value for key, _, value in pairs if not key]:
        raise InputError("wrong_options", f"{_spelt(name)} {wrong[0]} is not of the form {form}.")
    if name != "shape":
        return {key: value for key, _, value in pairs}
    shapes = {key: sizes.split("x") if sizes else [] for key, _, sizes in pairs}
    if wrong := [key for key, sizes in shapes.items() if not all(map(str.isdecimal, sizes))]:
        raise InputError("wrong_options", f"The --shape of {wrong[0]} is not of the form {form}.")
    return shapes


def job_options(flags: Flags) -> JobOptions:
    from pydantic import TypeAdapter, ValidationError

    given = {
        name: _entries(name, value) if get_origin(TYPES[name]) is dict else value
        for name, value in flags.items()
        if value is not None
    }
    try:
        return TypeAdapter(JobOptions).validate_python(given, context=unlisted(given))
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError("wrong_options", f"{_spelt(name)}: {problem}.") from None
