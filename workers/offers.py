"""What a worker offers, what a job needs, and whether the two fit.

`--help` reads this module, so what only a worker needs is imported there.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nodewise.engine.deployment import DEFAULT_RUNTIME, Target
from nodewise.engine.errors import InputError
from nodewise.engine.runtimes import drivers


@dataclass(frozen=True)
class Need:
    cuda: bool = False
    # The runtime's version, or its beginning: 1.32 takes 1.32.1. Any but onnxruntime is named too: openvino-2026.5.
    version: str | None = None

    @classmethod
    def of(cls, cuda: bool, runtime: str, version: str | None) -> "Need":
        return cls(cuda, "-".join(filter(None, (runtime * (runtime != DEFAULT_RUNTIME), version))) or None)

    @property
    def suffix(self) -> str:
        """Tells its queue from the others. That of the jobs which any worker can take is empty."""
        return ":cuda" * self.cuda + (f":{self.version}" if self.version else "")


@dataclass(frozen=True)
class Installed:
    runtime: str
    version: str | None

    def __str__(self) -> str:
        return f"{self.runtime} {self.version or 'of no known version'}"

    def meets(self, cuda: bool = False) -> list[Need]:
        parts = self.version.split(".") if self.version else []
        return [Need.of(cuda, self.runtime, ".".join(parts[:count])) for count in range(len(parts) + 1)]


@dataclass(frozen=True)
class Offer:
    device: str = "cpu"  # What `auto` picks. A worker with a GPU takes jobs for the CPU too.
    runtime: str = DEFAULT_RUNTIME
    version: str | None = None  # Unknown where the runtime does not load.
    trouble: str = field(default="", compare=False)  # Why its GPU is unused or distrusted, or nothing runs at all.
    others: tuple[Installed, ...] = ()  # Its other runtimes. Where they lie is known to the worker alone.

    @property
    def installed(self) -> list[Installed]:
        return [Installed(self.runtime, self.version), *self.others]

    def __str__(self) -> str:
        return ", ".join(f"{installed} on {self.device}" for installed in self.installed)

    @property
    def meets(self) -> list[Need]:
        needs = (need for cuda in {False, self.device == "cuda"} for one in self.installed for need in one.meets(cuda))
        return list(dict.fromkeys(needs))


@dataclass(frozen=True)
class Interpreters:
    """A worker's runtimes, each with its Python: None for the worker's own. A job picks one by name and version."""

    pythons: dict[Installed, str | None] = field(default_factory=dict)

    @classmethod
    def found(cls, own: Offer, listed: Sequence[str]) -> "Interpreters":
        pythons: dict[Installed, str | None] = dict.fromkeys([*own.installed, *_beside_our_own()])
        for python in listed:
            pythons |= {installed: python for installed in _installed_for(python) if installed not in pythons}
        return cls(pythons)

    def python_for(self, need: Need) -> str | None:
        return next((python for one, python in self.pythons.items() if need in one.meets(need.cuda)), None)


def _beside_our_own() -> Iterator[Installed]:
    """Those that came as extras. They are not loaded until a job asks for them."""
    from importlib import metadata

    for runtime in sorted(drivers().keys() - {DEFAULT_RUNTIME}):
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield Installed(runtime, metadata.version(runtime))


def _asked(runtime: str, python: str | None) -> Installed:
    from nodewise.engine.runtimes.hosted.launch import about

    return Installed(runtime, about(runtime, python).version)


def require_version(version: str, target: Target) -> None:
    """For a check on this machine."""
    if (need := Need.of(False, target.runtime, version)) not in (
        found := _asked(target.runtime, target.python)
    ).meets():
        raise unmet(need, [Offer(runtime=found.runtime, version=found.version)])


def _installed_for(python: str) -> list[Installed]:
    import logging

    found, problems = [], []
    for runtime in drivers():
        try:
            found.append(_asked(runtime, python))
        except InputError as error:
            problems.append(str(error))
    if not found:
        logging.getLogger("nodewise.worker").warning("A listed interpreter is not offered. %s", problems[0])
    return found


def unmet(need: Need, offers: Sequence[Offer]) -> InputError:
    listed = "; ".join(sorted(set(map(str, offers))))
    if need.cuda and all(offer.device != "cuda" for offer in offers):
        return InputError(
            "no_gpu", f"The device cuda was asked for, but no worker has a usable GPU. Offered: {listed}."
        )
    version = need.version or ""
    wanted = (
        f"Version {version} of the runtime" if version[:1].isdigit() else f"The runtime {version.replace('-', ' ')}"
    )
    return InputError(
        "no_runtime", f"{wanted}{' on cuda' * need.cuda} was asked for, and is not at hand. Offered: {listed}."
    )
