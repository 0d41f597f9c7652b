"""From the user's words to a runtime."""

import importlib

from nodewise.engine import runtimes
from nodewise.engine.arrays.device import Device
from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError
from nodewise.engine.runtimes.protocol import Runtime


def runtime_for(target: Target, deployment: Deployment, device: Device) -> Runtime:
    """Raises InputError if it is not installed, or lacks the provider or a setting of the deployment."""
    if target.runtime not in (known := runtimes.drivers()):
        raise InputError("no_runtime", f"There is no runtime {target.runtime}. There are {', '.join(known)}.")
    module = importlib.import_module(f"{runtimes.__name__}.{target.runtime}.runtime")
    chosen: Runtime = module.chosen(target, deployment, device)
    return chosen
