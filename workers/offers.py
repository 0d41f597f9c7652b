"""What a worker offers, what a job needs, and whether the two fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nodewise.engine.errors import InputError


@dataclass(frozen=True)
class Need:
    cuda: bool = False
    version: str | None = None  # The runtime's, or its beginning: 1.32 takes 1.32.1.

    @property
    def suffix(self) -> str:
        """Tells its queue from the others. That of the jobs which any worker can take is empty."""
        return ":cuda" * self.cuda + (f":{self.version}" if self.version else "")


@dataclass(frozen=True)
class Offer:
    device: str = "cpu"  # What `auto` picks. A worker with a GPU takes jobs for the CPU too.
    runtime: str = "onnxruntime"
    version: str | None = None  # Unknown where the runtime does not load.
    trouble: str = field(default="", compare=False)  # Why its GPU is unused or distrusted, or nothing runs at all.

    def __str__(self) -> str:
        return f"{self.runtime} {self.version or 'of no known version'} on {self.device}"

    @property
    def meets(self) -> list[Need]:
        parts = self.version.split(".") if self.version else []
        versions = [".".join(parts[:count]) or None for count in range(len(parts) + 1)]
        return [Need(cuda, version) for cuda in {False, self.device == "cuda"} for version in versions]


def unmet(need: Need, offers: Sequence[Offer]) -> InputError:
    listed = "; ".join(sorted(set(map(str, offers))))
    if need.cuda and all(offer.device != "cuda" for offer in offers):
        return InputError(
            "no_gpu", f"The device cuda was asked for, but no worker has a usable GPU. Offered: {listed}."
        )
    wanted = f"Version {need.version} of the runtime{' on cuda' * need.cuda}"
    return InputError("no_runtime", f"{wanted} was asked for, and is not at hand. Offered: {listed}.")
