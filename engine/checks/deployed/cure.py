"""Finding what to change in a deployment so that a fault goes away. Every cure has been run."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import ModelProto

from nodewise.engine.deployment import Deployment
from nodewise.engine.runtimes.protocol import Runtime

# Without VNNI, x86 kernels add two 8-bit products in 16 bits, which saturates. This setting takes a slower, safe way.
EXACT_QUANTISATION = {"session.x64quantprecision": "1"}

Cures = Callable[[Deployment], bool]


def _needed(cures: Callable[[list[str]], bool], kept: list[str], maybe: list[str]) -> list[str]:
    """The few of `maybe` that cure together with `kept`, given that all of them do and `kept` alone does not.

    Later names are preferred: an early pass often only prepares the graph for the one that goes wrong.
    """
    if len(maybe) == 1:
        return maybe
    early, late = maybe[: len(maybe) // 2], maybe[len(maybe) // 2 :]
    if cures(kept + late):
        return _needed(cures, kept, late)
    from_early = _needed(cures, kept + late, early)
    return from_early if cures(kept + from_early) else from_early + _needed(cures, kept + from_early, late)


def find_cure(
    model: ModelProto, runtime: Runtime, deployment: Deployment, cures: Cures, settings: Sequence[Deployment]
) -> Deployment | None:
    """`settings` are tried first, since they give up less speed than a pass that is turned off."""

    def changing(others: Sequence[Deployment]) -> list[Deployment]:
        """Not every runtime has every setting."""
        return [other for other in others if runtime.script(other) != runtime.script(deployment)]

    if cure := next(filter(cures, changing(settings)), None):
        return cure
    for names in runtime.suspect_optimizers(model, deployment):
        if names and cures(deployment.disabling(names)):
            return deployment.disabling(_needed(lambda some: cures(deployment.disabling(some)), [], names))
    last = changing([replace(deployment, level="none")])
    exact = replace(deployment, precision="float32")
    if runtime.arithmetic(exact).narrow_unit < runtime.arithmetic(deployment).narrow_unit:
        last.insert(0, exact)
    return next(filter(cures, last), None)


def passes_turned_off(deployment: Deployment, cure: Deployment | None) -> tuple[str, ...]:
    return cure.disabled_optimizers[len(deployment.disabled_optimizers) :] if cure else ()


def advice(deployment: Deployment, cure: Deployment | None) -> str:
    if cure is None:
        return "No optimiser pass or setting was found that cures it."
    if passes := list(passes_turned_off(deployment, cure)):
        call, flags = f"disabled_optimizers={passes}", [f"--disable-optimizer {shlex.quote(name)}" for name in passes]
    elif cure.session_config != deployment.session_config:
        entries = [f"{key}={value}" for key, value in EXACT_QUANTISATION.items()]
        call, flags = f"the session entry {entries[0]}", [f"--session-config {entry}" for entry in entries]
    elif cure.precision != deployment.precision:
        call, flags = f"{cure.precision} for its precision", [f"--precision {cure.precision}"]
    elif cure.memory_reuse != deployment.memory_reuse:
        call, flags = "enable_mem_reuse=False", ["--no-memory-reuse"]
    else:
        call, flags = "graph optimisations off", ["--optimization-level none"]
    return f"Create the session with {call} (here: {' '.join(flags)}); that was run, and cures it."
