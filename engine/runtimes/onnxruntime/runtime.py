"""onnxruntime, on one of its providers."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from nodewise.engine.arrays.device import Device
from nodewise.engine.deployment import Deployment
from nodewise.engine.formats.model import Model
from nodewise.engine.formats.onnx_weights import LARGE_ELEMENTS
from nodewise.engine.runtimes.onnxruntime import passes
from nodewise.engine.runtimes.onnxruntime.opsets import as_accepted
from nodewise.engine.runtimes.onnxruntime.session import CPU_PROVIDER, CUDA_PROVIDER, OnnxSession, session_options
from nodewise.engine.runtimes.protocol import Arithmetic, Feeds, Saving, Session

SIZE_IN_PROFILE = re.compile(r'"name" ?: ?"(.*?)_kernel_time".*?"output_size" ?: ?"(\d+)"')
TRUE_FLOAT32 = {"use_tf32": "0"}  # The operators' bounds are those of true float32.
UNPACKED = {"session.disable_prepacking": "1"}
TF32_UNIT = 2.0**-11


def _as_written(config: Mapping[str, str]) -> Any:
    options = session_options("none", config)
    options.enable_mem_reuse = False  # Reuse makes some valid models raise.
    options.enable_cpu_mem_arena = False  # An arena is given back only with the last of its tensors.
    return options


@dataclass(frozen=True)
class OnnxRuntime:
    provider: str = CPU_PROVIDER
    version: str = onnxruntime.__version__

    @classmethod
    def beside(cls, device: Device) -> "OnnxRuntime":
        """On the provider that computes where the engine does."""
        return cls(CUDA_PROVIDER if device.buffers == "cuda" else CPU_PROVIDER)

    def arithmetic(self, deployment: Deployment) -> Arithmetic:
        if self.provider == CPU_PROVIDER:
            return Arithmetic()
        options = deployment.provider_options
        return Arithmetic(
            product_unit=TF32_UNIT * (options.get("use_tf32") != "0"),
            repeatable=False,  # CUDA picks kernels by timing them, and some add in any order.
            as_written=options == TRUE_FLOAT32,
            only_products_differ=options.keys() <= TRUE_FLOAT32.keys(),  # Other options reach pools and norms too.
        )

    def accepted(self, model: Model) -> Model:
        return as_accepted(model)

    def open_as_written(self, model: onnx.ModelProto, deployment: Deployment | None = None) -> Session:
        options = _as_written({"session.record_ep_graph_assignment_info": "1"})
        return OnnxSession(model, options, self.provider, deployment.provider_options if deployment else TRUE_FLOAT32)

    def open_as_deployed(self, model: onnx.ModelProto, deployment: Deployment, saving: Saving | None = None) -> Session:
        options = session_options(deployment.level, deployment.session_config)
        options.enable_mem_reuse = deployment.memory_reuse
        if saving:
            options.optimized_model_filepath = str(saving.model)
            prefix = "session.optimized_model_external_initializers"
            entries = {f"{prefix}_file_name": saving.weights.name, f"{prefix}_min_size_in_bytes": str(LARGE_ELEMENTS)}
            for key, value in (entries | ({} if saving.to_run else UNPACKED)).items():
                options.add_session_config_entry(key, value)
        return OnnxSession(model, options, self.provider, deployment.provider_options, deployment.disabled_optimizers)

    def output_sizes(self, model: onnx.ModelProto, feeds: Feeds) -> dict[str, int]:
        options = _as_written(UNPACKED)
        with tempfile.TemporaryDirectory(prefix="nodewise-") as folder:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
            (session := OnnxSession(model, options, self.provider, TRUE_FLOAT32)).run(feeds)
            # It is meant to be JSON, but names are written into it as they are.
            return {name: int(size) for name, size in SIZE_IN_PROFILE.findall(session.profile())}

    def suspect_optimizers(self, model: onnx.ModelProto, deployment: Deployment) -> Iterator[list[str]]:
        return passes.suspect_optimizers(model, self.provider, deployment)
