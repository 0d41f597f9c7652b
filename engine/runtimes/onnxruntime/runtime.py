"""onnxruntime, on one of its providers: the one that this process imports, or another in a host."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from nodewise.engine.arrays.device import Device
from nodewise.engine.deployment import Deployment, Target
from nodewise.engine.errors import InputError
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_functions import nested_nodes
from nodewise.engine.formats.onnx_weights import LARGE_ELEMENTS
from nodewise.engine.runtimes.hosted.process import Host
from nodewise.engine.runtimes.hosted.runtime import offered_provider
from nodewise.engine.runtimes.onnxruntime import driver, passes
from nodewise.engine.runtimes.onnxruntime.opsets import Acceptance
from nodewise.engine.runtimes.onnxruntime.providers import precision_under, without_narrowing
from nodewise.engine.runtimes.onnxruntime.session import INFORMATION, HostedOnnxSession, OnnxSession, Settings, amended
from nodewise.engine.runtimes.protocol import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    UNITS,
    Arithmetic,
    Crash,
    Feeds,
    Saving,
    Script,
    Session,
)

SIZE_IN_PROFILE = re.compile(r'"name" ?: ?"(.*?)_kernel_time".*?"output_size" ?: ?"(\d+)"')
TRUE_FLOAT32 = {"use_tf32": "0"}  # The operators' bounds are those of true float32.
UNPACKED = {"session.disable_prepacking": "1"}
# The engine is computing at the same time, and idle threads that spin would take its cores.
NO_SPINNING = {"session.intra_op.allow_spinning": "0"}
WITH_A_GRAPH = (CPU_PROVIDER, CUDA_PROVIDER)  # Any other provider is taken to compile.
OLDEST_HOSTED, FIRST_WITH_LAYOUT_LEVEL = (1, 16), (1, 23)
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}


@dataclass(frozen=True)
class OnnxRuntime:
    name = title = "onnxruntime"
    is_live = True

    provider: str = CPU_PROVIDER
    version: str = driver.VERSION
    host: Host | None = None
    # The user's. A provider that compiles may need its options as written too, to find its device or its library.
    shipped: Deployment = field(default_factory=Deployment, compare=False)

    @classmethod
    def beside(cls, device: Device) -> "OnnxRuntime":
        """On the provider that computes where the engine does."""
        return cls(CUDA_PROVIDER if device.buffers == "cuda" else CPU_PROVIDER)

    @cached_property
    def shortcomings(self) -> list[str]:
        if self.host is None or passes.passes_run(self._log_of, passes.any_model(), Deployment()):
            return []
        return [
            f"onnxruntime {self.version} does not tell which optimiser passes it runs. A cure is sought among those "
            f"of {driver.VERSION}, so it may name none."
        ]

    @property
    def _as_written(self) -> Deployment:
        options = TRUE_FLOAT32 if self.provider in WITH_A_GRAPH else without_narrowing(self.shipped.provider_options)
        # Reuse of memory makes some valid models raise.
        return Deployment("none", provider_options=options, memory_reuse=False, precision=self.shipped.precision)

    @property
    def folding(self) -> Deployment | None:
        return None if self.provider in WITH_A_GRAPH else replace(self._as_written, level="basic")

    @property
    def written_arithmetic(self) -> Arithmetic:
        return Arithmetic() if self.provider in WITH_A_GRAPH else self.arithmetic(self._as_written)

    def arithmetic(self, deployment: Deployment) -> Arithmetic:
        options = deployment.provider_options
        if self.provider == CPU_PROVIDER:
            return Arithmetic()
        if self.provider != CUDA_PROVIDER:
            known = precision_under(self.provider, options) or "float32"
            return Arithmetic(compiles=True, precision=max(deployment.precision or known, known, key=UNITS.__getitem__))
        return Arithmetic(
            product_unit=UNITS["tf32"] * (options.get("use_tf32") != "0"),
            repeatable=False,  # CUDA picks kernels by timing them, and some add in any order.
            as_written=options == TRUE_FLOAT32,
            only_products_differ=options.keys() <= TRUE_FLOAT32.keys(),  # Other options reach pools and norms too.
        )

    def accepted(self, model: Model) -> Model:
        cpu = OnnxRuntime(CPU_PROVIDER, self.version, self.host)
        return Acceptance(self.version, cpu.open_as_written, is_recent=self.host is None).of(model)

    def _settings(self, deployment: Deployment) -> Settings:
        options = {} if self.provider == CPU_PROVIDER else dict(deployment.provider_options)
        if self.provider == CUDA_PROVIDER and _release(self.version) < (1, 18):  # It refuses the option.
            options.pop("use_tf32", None)
        return {
            "provider": self.provider,
            "provider_options": options,
            "level": LEVELS[deployment.level],
            "disabled_optimizers": list(deployment.disabled_optimizers),
            "session_config": dict(deployment.session_config),
            "memory_reuse": deployment.memory_reuse,
        }

    def _open(
        self, model: onnx.ModelProto, settings: Settings, limited: bool = True
    ) -> OnnxSession | HostedOnnxSession:
        settings = settings | {"session_config": NO_SPINNING | settings["session_config"]}
        if self.host:
            return HostedOnnxSession(self.host, model, settings, limited)
        return OnnxSession(model, settings, limited)

    def _written_settings(self, deployment: Deployment | None) -> Settings:
        plain = replace(self._as_written, provider_options=(deployment or self._as_written).provider_options)
        return amended(self._settings(plain), enable_cpu_mem_arena=False)  # An arena goes only with its last tensor.

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        recording = {} if self.host else {"session.record_ep_graph_assignment_info": "1"}
        return self._open(model, amended(self._written_settings(deployment), recording))

    def open_as_deployed(self, model: onnx.ModelProto, deployment: Deployment, saving: Saving | None = None) -> Session:
        settings = self._settings(deployment)
        if saving is None:
            return self._open(model, settings)
        prefix = "session.optimized_model_external_initializers"
        entries = {f"{prefix}_file_name": saving.weights.name, f"{prefix}_min_size_in_bytes": str(LARGE_ELEMENTS)}
        settings = amended(settings, {} if saving.to_run else UNPACKED)
        # The graph is saved without the limits on its loops, and run with them.
        saver = self._open(model, amended(settings, entries, optimized_model_filepath=str(saving.model)), limited=False)
        nodes = nested_nodes(node for holder in (model.graph, *model.functions) for node in holder.node)
        return self._open(model, settings) if any(node.op_type == "Loop" for node in nodes) else saver

    def output_sizes(self, model: onnx.ModelProto, feeds: Feeds) -> dict[str, int]:
        with tempfile.TemporaryDirectory(prefix="nodewise-") as folder:
            profiling = {"enable_profiling": True, "profile_file_prefix": str(Path(folder, "profile"))}
            (session := self._open(model, amended(self._written_settings(None), UNPACKED, **profiling))).run(feeds)
            # It is meant to be JSON, but names are written into it as they are.
            profile = Path(session.profile()).read_text(errors="replace")
            return {name: int(size) for name, size in SIZE_IN_PROFILE.findall(profile)}

    def _log_of(self, model: onnx.ModelProto, deployment: Deployment) -> str:
        settings = amended(self._settings(deployment), log_severity_level=INFORMATION)
        if self.host is None:
            return OnnxSession.log_of(model, settings)
        try:
            return HostedOnnxSession(self.host, model, settings).log
        except Crash as crash:
            return crash.log

    def suspect_optimizers(self, model: onnx.ModelProto, deployment: Deployment) -> Iterator[list[str]]:
        teller = OnnxRuntime() if self.shortcomings else self
        return passes.suspect_optimizers(teller._log_of, model, deployment)

    def script(self, deployment: Deployment | None) -> Script:
        return Script(
            self.name, self._settings(deployment or self._as_written), self.host.python if self.host else None
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def chosen(target: Target, deployment: Deployment, device: Device) -> OnnxRuntime:
    """A provider that compiles runs in a host even if it is of this build, since its log has to be read."""
    host = Host(target.runtime, target.python) if target.python else None
    version, offered = (host.about.version, host.about.providers) if host else (driver.VERSION, driver.providers())
    title, provider = f"onnxruntime {version}", OnnxRuntime.beside(device).provider
    if _release(version) < OLDEST_HOSTED:
        raise InputError("no_runtime", f"{title} is too old to be checked. It must be 1.16 or newer.")
    if deployment.level == "layout" and _release(version) < FIRST_WITH_LAYOUT_LEVEL:
        raise InputError("wrong_options", f"{title} has no optimisation level layout. Its level all does that work.")
    if target.provider:
        provider = offered_provider(target.provider, offered, title)
    elif host and provider not in offered:  # The engine has a GPU, and that build is for the CPU.
        provider = CPU_PROVIDER
    if provider in WITH_A_GRAPH and deployment.precision not in (None, "float32"):
        problem = f"{provider} computes in the model's own types, so the precision cannot be {deployment.precision}."
        raise InputError("wrong_options", f"{problem} On CUDA, TF32 is allowed for unless use_tf32 is 0.")
    if provider not in WITH_A_GRAPH:
        host = host or Host(target.runtime)
    runtime = OnnxRuntime(provider, version, host, deployment)
    if provider != CPU_PROVIDER and (host or target.provider):
        try:
            runtime.open_as_deployed(passes.any_model(), deployment)
        except Crash as crash:
            raise InputError("no_provider", f"{title} cannot set up {provider}: {crash}") from crash
    return runtime
