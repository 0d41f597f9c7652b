"""The `nodewise` command. Each command imports what it needs only when it runs, so `--help` answers at once."""

import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from engine import __version__
from engine.errors import InputError, Unsupported, unexpected
from engine.request import OPSET, OPSETS, DeviceChoice, Options, Request, Source
from service.terminal import printable, report_text

if TYPE_CHECKING:
    from workers.options import JobOptions
    from workers.settings import Settings

PASS, FAIL, WRONG_INPUT, NO_VERDICT = range(4)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An ONNX or CNTK model.")]
InputPaths = Annotated[list[Path] | None, Argument(metavar="[INPUTS]...", help=".npz files, keyed by input name.")]
DeviceOption = Annotated[DeviceChoice, Option(help="Where to compute. cuda never falls back to the CPU.")]
OutputsOption = Annotated[list[str] | None, Option(metavar="NAME...", help="Tensors to take as the model's outputs.")]
OpsetOption = Annotated[int, Option(min=OPSETS[0], max=OPSETS[-1], help="The opset that a CNTK model converts to.")]
DataOption = Annotated[Path | None, Option(metavar="DIR", help="The data folder. [default: nodewise-data]")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nodewise {__version__}")
        raise typer.Exit


@app.callback()
def nodewise(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Verify ONNX and CNTK models node by node.

    Exit status: 0 pass, 1 fail, 2 wrong input or call, 3 no verdict.
    """


def _require_writable(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Refuse before the work, not after it, and never write over a file that the command reads."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken and not path.is_char_device():
            raise InputError("unwritable", f"Cannot write {path}: the command already uses that file.")
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InputError("unwritable", f"Cannot write {path}: {cause}.")
        taken.add(path.resolve())


def _pairs(option: str, form: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts or ()]
    if wrong := [value for name, _, value in pairs if not name]:
        raise InputError("wrong_options", f"{option} {wrong[0]} is not of the form {form}.")
    return {name: value for name, _, value in pairs}


def _shapes(texts: list[str] | None) -> dict[str, list[str]]:
    shapes = {name: sizes.split("x") if sizes else [] for name, sizes in _pairs("--shape", "NAME=2x3", texts).items()}
    if wrong := [name for name, sizes in shapes.items() if not all(map(str.isdecimal, sizes))]:
        raise InputError("wrong_options", f"The --shape of {wrong[0]} is not of the form NAME=2x3.")
    return shapes


def _job_options(**given: object) -> "JobOptions":
    from pydantic import ValidationError

    from workers.options import JobOptions, first_problem

    try:
        return JobOptions.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        name, problem = first_problem(error)
        raise InputError("wrong_options", f"--{name.replace('_', '-')}: {problem}.") from None


@app.command()
def check(
    model: ModelPath,
    inputs: InputPaths = None,
    against: Annotated[Path | None, Option(metavar="ORIGINAL", help="The model that MODEL was derived from.")] = None,
    expected: Annotated[Path | None, Option(metavar="FILE", help="Tensors recorded elsewhere, by name.")] = None,
    rtol: Annotated[float | None, Option(help="Your relative budget for each output element.")] = None,
    atol: Annotated[float | None, Option(help="Your absolute budget for each output element.")] = None,
    min_snr: Annotated[float | None, Option(metavar="DB", help="Your budget as signal to noise.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Your budget as the same K best classes.")] = None,
    optimization_level: Annotated[str, Option(metavar="LEVEL", help="none, basic, extended, layout or all.")] = "all",
    disable_optimizer: Annotated[list[str] | None, Option(metavar="NAME", help="A pass that you turn off.")] = None,
    session_config: Annotated[list[str] | None, Option(metavar="K=V", help="A session entry that you set.")] = None,
    provider_option: Annotated[list[str] | None, Option(metavar="K=V", help="A CUDA option that you set.")] = None,
    memory_reuse: Annotated[bool, Option(help="Your session's enable_mem_reuse.")] = True,
    waive: Annotated[list[str] | None, Option(metavar="NODE|KIND", help="A known fault that is not to fail.")] = None,
    shape: Annotated[list[str] | None, Option(metavar="NAME=2x3", help="The shape of a generated input.")] = None,
    seed: Annotated[int, Option(help="The seed of generated inputs.")] = 0,
    outputs: OutputsOption = None,
    opset: OpsetOption = OPSET,
    device: DeviceOption = "auto",
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    html_path: Annotated[Path | None, Option("--html", metavar="FILE", help="Write the report as one page.")] = None,
    bundle: Annotated[Path | None, Option(metavar="DIR", help="Write a reproduction of each fault.")] = None,
) -> None:
    """Verify a model, as written and as you deploy it. With no INPUTS, inputs are generated."""
    _require_writable([json_path, html_path], [model, *(inputs or ()), expected, against])
    options = _job_options(
        rtol=rtol,
        atol=atol,
        min_snr=min_snr,
        top_k=top_k,
        optimization_level=optimization_level,
        disable_optimizer=disable_optimizer,
        session_config=_pairs("--session-config", "K=V", session_config),
        provider_option=_pairs("--provider-option", "K=V", provider_option),
        memory_reuse=memory_reuse,
        waive=waive,
        shape=_shapes(shape),
        seed=seed,
        outputs=outputs,
        opset=opset,
        device=device,
    )
    recorded, original = (Source.local(path) if path else None for path in (expected, against))
    from engine.verify.check import check as verify

    sources = tuple(map(Source.local, inputs or ()))
    outcome = verify(Request(Source.local(model), sources, recorded, options.for_engine(), original))
    report = outcome.report
    print(report_text(report))
    if json_path:
        json_path.write_text(report.to_json() + "\n", encoding="utf-8")
    if html_path:
        from service.html import standalone_report

        html_path.write_text(standalone_report(report), encoding="utf-8", errors="backslashreplace")
    for folder in outcome.bundle.write(bundle) if bundle and outcome.bundle else ():
        print(printable(f"  reproduction: python {folder / 'reproduce.py'}"))
    raise typer.Exit({"pass": PASS, "fail": FAIL, "incomplete": NO_VERDICT}[report.verdict])


@app.command()
def run(
    model: ModelPath,
    output: Annotated[Path, Option(metavar="OUT.npz", help="Where to write the tensors.")],
    inputs: InputPaths = None,
    all_nodes: Annotated[bool, Option("--all-nodes", help="Write every node's result, not only the outputs.")] = False,
    outputs: OutputsOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Run a model in the engine alone."""
    _require_writable([output], [model, *(inputs or ())])
    from engine.batches import read_batches, run_batch
    from engine.device import choose_device
    from engine.formats.model import load_model
    from engine.formats.tensors import save_tensors
    from engine.outputs import with_outputs

    chosen, loaded = choose_device(device), with_outputs(load_model(Source.local(model)), outputs or ())
    remarks = list(loaded.graph.remarks)
    samples = read_batches(loaded, [Source.local(path) for path in inputs or ()], remarks)
    if len(samples) > 1:
        raise InputError("wrong_options", f"The input files are {len(samples)} samples, and run takes one.")
    tensors = run_batch(loaded, samples[0], chosen, all_nodes=all_nodes)
    save_tensors(output, tensors)
    for line in [
        *remarks,
        f"Wrote {len(tensors)} tensor{'s' * (len(tensors) != 1)} to {output} (engine {chosen.engine}).",
    ]:
        print(printable(line))


@app.command()
def convert(
    model: Annotated[Path, Argument(metavar="CNTK_MODEL")],
    output: Annotated[Path, Argument(metavar="OUT.onnx")],
    inputs: InputPaths = None,
    names: Annotated[Path | None, Option(metavar="NAMES.json", help="Write each CNTK uid's ONNX name.")] = None,
    outputs: OutputsOption = None,
    opset: OpsetOption = OPSET,
    test_data: Annotated[Path | None, Option(metavar="DIR", help="Write test_data_set folders from INPUTS.")] = None,
) -> None:
    """Convert a CNTK model to ONNX. `check` on the CNTK model proves the same conversion."""
    _require_writable([output, names], [model, *(inputs or ())])
    if inputs and not test_data:
        raise InputError("wrong_options", "convert reads INPUTS only to write test data. Add --test-data DIR.")
    from engine.convert.model import convert as convert_model
    from engine.convert.saving import require_empty, save_model, save_test_data
    from engine.formats.model import load_model
    from engine.outputs import with_outputs
    from engine.samples import generate_sample, read_samples

    loaded = with_outputs(load_model(Source.local(model)), outputs or ())
    conversion = convert_model(loaded, opset)
    remarks = [*loaded.graph.remarks, *conversion.remarks]
    if test_data:
        require_empty(test_data)
        sources = list(map(Source.local, inputs or ()))
        samples = read_samples(loaded, sources, remarks) if sources else [generate_sample(loaded, Options(), remarks)]
        save_test_data(loaded, conversion, samples, test_data)
        remarks.append(f"Wrote test data. To run it: python {test_data / 'run.py'}")
    save_model(conversion.proto, output)
    if names:
        listing = json.dumps([asdict(name) for name in conversion.names], indent=1, ensure_ascii=False)
        names.write_text(listing + "\n", encoding="utf-8")
    for line in [*remarks, f"Wrote {output}. To prove the conversion on your data: nodewise check {model} INPUTS"]:
        print(printable(line))


def _settings(data: Path | None) -> "Settings":
    if os.name != "posix":
        raise InputError("wrong_platform", "The service runs on Linux and macOS. Here, use docker-compose.yml.")
    from pydantic import ValidationError

    from workers.settings import PREFIX, Settings

    try:
        return Settings(data=data) if data else Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        raise InputError("wrong_setting", f"{PREFIX}{str(problem['loc'][0]).upper()} is wrong: {cause}.") from None


@app.command()
def serve(
    host: Annotated[str, Option(help="Beyond loopback, NODEWISE_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    data: DataOption = None,
    workers: Annotated[int | None, Option(min=0, help="[default: one for each GPU, else one]")] = None,
) -> None:
    """Run the whole service: front end, workers and, unless NODEWISE_REDIS_URL is set, its own Redis."""
    settings = _settings(data)
    from service import supervisor

    supervisor.serve(settings, host, port, workers)


@app.command()
def worker(data: DataOption = None) -> None:
    """Run one more worker for the service at NODEWISE_REDIS_URL."""
    settings = _settings(data)
    if settings.redis_url is None:
        raise InputError(
            "wrong_setting", "Set NODEWISE_REDIS_URL to the Redis of the service that is to get this worker."
        )
    from service.supervisor import wait_for_redis
    from workers.main import run_worker

    wait_for_redis(settings.redis_url, "the Redis at NODEWISE_REDIS_URL")
    run_worker(settings)


def _stop(status: int, message: str) -> NoReturn:
    print(f"nodewise: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def _with_outputs_repeated(words: list[str]) -> list[str]:
    """The parser gives an option one value. After --outputs, each word up to the next option or file is another."""
    spelled: list[str] = []
    for word in words:
        is_name = not (word.startswith("-") or word.endswith((".npz", ".npy", ".onnx")) or os.path.isfile(word))  # noqa: PTH113
        spelled += ["--outputs", word] if is_name and spelled[-2:-1] == ["--outputs"] else [word]
    return spelled


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(_with_outputs_repeated(sys.argv[1:]), prog_name="nodewise")
    except InputError as error:
        _stop(WRONG_INPUT, str(error))
    except OSError as error:
        _stop(WRONG_INPUT, f"Cannot write {error.filename or 'the result'}: {error.strerror}.")
    except Unsupported as error:
        _stop(NO_VERDICT, str(error))
    except Exception as error:  # Python's own status for this is 1, which would say that the model failed.
        if os.environ.get("NODEWISE_TRACEBACK"):
            traceback.print_exc()
        _stop(NO_VERDICT, unexpected(error)[1])
