"""The options of a check, as the command line and the job route both take them."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from nodewise.engine.deployment import Deployment, Level
from nodewise.engine.request import OPSET, OPSETS, Budget, DeviceChoice, Options

# Only entries that can change a model's results. Others name files or addresses, or alter the whole process.
SESSION_KEYS = re.compile(
    r"(optimization|mlas)\.[a-z0-9_.]+|session\.(x64quantprecision|qdq\w+|(dis|en)able_\w*(qdq|prepacking|inlining)\w*"
    r"|strict_shape_type_inference|(intra|inter)_op\.allow_spinning)"
)
PROVIDER_KEYS = re.compile(
    r"use_tf32|cudnn_conv\w+|prefer_nhwc|fuse_conv_bias|sdpa_kernel|enable_skip_layer_norm_strict_mode"
)
LEVEL_SPELLINGS = {
    "disable": "none",
    "disabled": "none",
    "disable_all": "none",
    "0": "none",
    "1": "basic",
    "2": "extended",
    "3": "layout",
    "99": "all",
}

LEAST_MEMORY = 16 * 10**6

Entries = dict[str, str]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _plain_level(given: object) -> str:
    """onnxruntime's own names and numbers for the levels are taken too."""
    word = str(given).lower().removeprefix("ort_").removeprefix("enable_")
    return LEVEL_SPELLINGS.get(word, word)


def _only(keys: re.Pattern[str]) -> Callable[[Entries], Entries]:
    def vet(entries: Entries) -> Entries:
        if other := [key for key in entries if not keys.fullmatch(key)]:
            raise ValueError(f"{other[0]} is not among the entries that nodewise passes to onnxruntime")
        return entries

    return vet


def _workable(size: ByteSize) -> ByteSize:
    if size < LEAST_MEMORY:
        raise ValueError(f"it must be at least {LEAST_MEMORY // 10**6}MB, and a bare number counts bytes")
    return size


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The option that is wrong, and how."""
    problem = error.errors()[0]
    message = "There is no such option" if problem["type"] == "extra_forbidden" else problem["msg"]
    return ".".join(map(str, problem["loc"])), message.removeprefix("Value error, ")


class JobOptions(BaseModel):
    """The options of `nodewise check`. An unknown one is refused, since ignoring it could pass a model unchecked."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    device: DeviceChoice = "auto"
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    shape: dict[str, tuple[NonNegativeInt, ...]] = {}
    seed: NonNegativeInt = 0
    outputs: tuple[str, ...] = ()
    opset: Annotated[int, Field(ge=OPSETS[0], le=OPSETS[-1])] = OPSET
    min_snr: Annotated[float, Field(allow_inf_nan=False)] | None = None
    top_k: PositiveInt | None = None
    optimization_level: Annotated[Level, BeforeValidator(_plain_level)] = "all"
    disable_optimizer: tuple[str, ...] = ()
    session_config: Annotated[Entries, AfterValidator(_only(SESSION_KEYS))] = {}
    provider_option: Annotated[Entries, AfterValidator(_only(PROVIDER_KEYS))] = {}
    memory_reuse: bool = True
    waive: tuple[str, ...] = ()
    memory: Annotated[ByteSize, AfterValidator(_workable)] | None = None

    def for_engine(self) -> Options:
        return Options(
            device=self.device,
            budget=Budget(self.rtol, self.atol, self.min_snr, self.top_k),
            deployment=Deployment(
                self.optimization_level,
                self.disable_optimizer,
                self.session_config,
                self.provider_option,
                self.memory_reuse,
            ),
            shapes=self.shape,
            seed=self.seed,
            outputs=self.outputs,
            opset=self.opset,
            waive=self.waive,
            memory=self.memory and int(self.memory),
        )
