"""The options of a check. The flags of the commands and the `options` of a job both follow from JobOptions.

`--help` reads this module, so pydantic, which is slow to import, is imported only to validate.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from nodewise.engine.deployment import DEFAULT_RUNTIME, Deployment, FloatFormat, Level, Target
from nodewise.engine.request import OPSET, OPSETS, STEPS, Budget, Decoding, DeviceChoice, ImageOptions, Options
from nodewise.engine.runtimes import drivers
from nodewise.workers.offers import Need

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, ValidationError

# Only entries that can change a model's results. Others name files or addresses, or alter the whole process.
SESSION_KEYS = re.compile(
    r"(optimization|mlas)\.[a-z0-9_.]+|session\.(x64quantprecision|qdq\w+|(dis|en)able_\w*(qdq|prepacking|inlining)\w*"
    r"|strict_shape_type_inference|(intra|inter)_op\.allow_spinning)"
)
PROVIDER_KEYS = re.compile(
    r"use_tf32|cudnn_conv\w+|prefer_nhwc|fuse_conv_bias|sdpa_kernel|enable_skip_layer_norm_strict_mode"
    r"|(trt|migraphx)_(fp|bf)16_enable|trt_(builder_optimization_level|layer_norm_fp32_fallback|min_subgraph_size)"
    r"|device_type|precision|(INFERENCE_PRECISION|EXECUTION_MODE|PERFORMANCE)_HINT|DYNAMIC_QUANTIZATION_GROUP_SIZE"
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


class Flag:
    """How an option appears on the command line. `given_as` is the type that is read there, if not the option's own."""

    def __init__(self, help: str, metavar: str | None = None, given_as: object = None, **settings: int) -> None:
        self.given_as = given_as
        self.settings: dict[str, Any] = {"help": help, "metavar": metavar, **settings}


class Valid:
    """Stands for pydantic's BeforeValidator, AfterValidator and Field."""

    def __init__(
        self, before: Callable[[Any], Any] | None = None, after: Callable[..., Any] | None = None, **limits: Any
    ) -> None:
        self.before, self.after, self.limits = before, after, limits

    def __get_pydantic_core_schema__(self, source: object, handler: "GetCoreSchemaHandler") -> object:
        from pydantic import AfterValidator, BeforeValidator, Field

        validators = self.before and BeforeValidator(self.before), self.after and AfterValidator(self.after)
        return handler.generate_schema(Annotated[source, Field(**self.limits), *filter(None, validators)])


class Bytes(int):
    """Stands for pydantic's ByteSize, which also reads text such as 2GB."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: "GetCoreSchemaHandler") -> object:
        from pydantic import ByteSize

        return handler.generate_schema(ByteSize)


def _plain_level(given: object) -> str:
    """onnxruntime's own names and numbers for the levels are taken too."""
    word = str(given).lower().removeprefix("ort_").removeprefix("enable_")
    return LEVEL_SPELLINGS.get(word, word)


def _only(keys: re.Pattern[str]) -> Valid:
    def vet(entries: Entries, info: Any) -> Entries:
        if (other := [key for key in entries if not keys.fullmatch(key)]) and info.field_name != info.context:
            raise ValueError(f"{other[0]} is not among the entries that nodewise passes to the runtime")
        return entries

    return Valid(after=vet)


def _workable(size: int) -> int:
    if size < LEAST_MEMORY:
        raise ValueError(f"it must be at least {LEAST_MEMORY // 10**6}MB, and a bare number counts bytes")
    return size


def _a_version(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9a-z+]{1,20}){0,4}", text):
        raise ValueError("it must be a version or its beginning, such as 1.32 or 1.32.1")
    return text


def _quotient(given: object) -> object:
    """Text such as 1/255."""
    match = re.fullmatch(r"([0-9.]+)/([0-9.]*[1-9][0-9.]*)", given) if isinstance(given, str) else None
    return float(match[1]) / float(match[2]) if match else given


def _by_channel(given: object) -> object:
    """One number, a list, or text with commas."""
    items = given if isinstance(given, list | tuple) else [given]
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]


def _a_runtime(name: str) -> str:
    if name.lower() not in drivers():
        raise ValueError(f"it must be one of {', '.join(drivers())}")
    return name.lower()


Factor = Annotated[float, Valid(before=_quotient, gt=0, allow_inf_nan=False)]
Provider = Annotated[str, Valid(pattern=r"^[A-Za-z0-9_.:,]{1,64}$")]
Version = Annotated[str, Valid(after=_a_version)]
Tolerance = Annotated[float, Valid(ge=0, allow_inf_nan=False)]
Decibels = Annotated[float, Valid(allow_inf_nan=False)]
Natural = Annotated[int, Valid(ge=0)]
Positive = Annotated[int, Valid(gt=0)]
Steps = Annotated[int, Valid(ge=0, le=4096)]
Prompt = Annotated[str, Valid(max_length=100_000)]
Memory = Annotated[Bytes, Valid(after=_workable)]


@dataclass(frozen=True)
class JobOptions:
    """The options of `nodewise check`. An unknown one is refused, since ignoring it could pass a model unchecked."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "coerce_numbers_to_str": True}

    rtol: Annotated[Tolerance | None, Flag("Your relative budget for each output element.")] = None
    atol: Annotated[Tolerance | None, Flag("Your absolute budget for each output element.")] = None
    min_snr: Annotated[Decibels | None, Flag("Your budget as signal to noise.", "DB")] = None
    top_k: Annotated[Positive | None, Flag("Your budget as the same K best classes.", "K")] = None
    max_kl: Annotated[Tolerance | None, Flag("Your budget for a decoder's worst KL divergence.", "X")] = None
    budget_for: Annotated[tuple[str, ...], Flag("An output that the budget is for, if not all.", "NAME")] = ()
    optimization_level: Annotated[
        Level, Valid(before=_plain_level), Flag("none, basic, extended, layout or all.", "LEVEL", str)
    ] = "all"
    disable_optimizer: Annotated[tuple[str, ...], Flag("A pass that you turn off.", "NAME")] = ()
    session_config: Annotated[Entries, _only(SESSION_KEYS), Flag("A session entry that you set.", "K=V")] = field(
        default_factory=dict
    )
    provider_option: Annotated[Entries, _only(PROVIDER_KEYS), Flag("A provider option that you set.", "K=V")] = field(
        default_factory=dict
    )
    memory_reuse: Annotated[bool, Flag("Your session's enable_mem_reuse.")] = True
    waive: Annotated[tuple[str, ...], Flag("A known fault that is not to fail.", "NODE|KIND")] = ()
    shape: Annotated[dict[str, tuple[Natural, ...]], Flag("The shape of a generated input.", "NAME=2x3")] = field(
        default_factory=dict
    )
    seed: Annotated[Natural, Flag("The seed of generated inputs.")] = 0
    prompt: Annotated[Prompt | None, Flag("The text that a decoder starts from.", "TEXT", str | None)] = None
    steps: Annotated[Steps | None, Flag(f"Steps through the cache or state. [default: {STEPS}]", "N")] = None
    state: Annotated[Entries, Flag("An input, and the output that it takes back.", "INPUT=OUTPUT")] = field(
        default_factory=dict
    )
    image_scale: Annotated[Factor | None, Flag("What pixels are multiplied by.", "1/255", str | None)] = None
    image_mean: Annotated[
        tuple[Annotated[float, Valid(allow_inf_nan=False)], ...],
        Valid(before=_by_channel),
        Flag("What is then subtracted.", "M,M,M"),
    ] = ()
    image_std: Annotated[tuple[Factor, ...], Valid(before=_by_channel), Flag("What then divides them.", "S,S,S")] = ()
    channel_order: Annotated[Literal["rgb", "bgr"] | None, Flag("The order that the model takes.")] = None
    outputs: Annotated[tuple[str, ...], Flag("Tensors to take as the model's outputs.", "NAME...")] = ()
    opset: Annotated[
        int,
        Valid(ge=OPSETS[0], le=OPSETS[-1]),
        Flag("The opset that a CNTK model converts to.", min=OPSETS[0], max=OPSETS[-1]),
    ] = OPSET
    no_time_axis: Annotated[bool, Flag("A CNTK model takes and gives samples, not sequences.")] = False
    memory: Annotated[Memory | None, Flag("A budget for tensors, such as 2GB.", "SIZE", str | None)] = None
    device: Annotated[DeviceChoice, Flag("Where to compute. cuda never falls back to the CPU.")] = "auto"
    runtime_version: Annotated[Version | None, Flag("The version of the runtime to insist on.", "1.32", str | None)] = (
        None
    )
    runtime: Annotated[str, Valid(after=_a_runtime), Flag("onnxruntime or openvino.", "NAME")] = DEFAULT_RUNTIME
    provider: Annotated[Provider | None, Flag("The runtime's provider or device.", "NAME", str | None)] = None
    precision: Annotated[FloatFormat | None, Flag("What the runtime computes float32 in.")] = None

    @property
    def need(self) -> Need:
        on_nvidia = (self.provider or "").lower().startswith(("cuda", "tensorrt", "nvtensorrt"))
        return Need.of(self.device == "cuda" or on_nvidia, self.runtime, self.runtime_version)

    def for_engine(self, python: str | None = None) -> Options:
        """`python` has the runtime installed. It is never a job's to say."""
        return Options(
            device=self.device,
            budget=Budget(self.rtol, self.atol, self.min_snr, self.top_k, self.budget_for, self.max_kl),
            deployment=Deployment(
                self.optimization_level,
                self.disable_optimizer,
                self.session_config,
                self.provider_option,
                self.memory_reuse,
                self.precision,
            ),
            shapes=self.shape,
            seed=self.seed,
            images=ImageOptions(self.image_scale, self.image_mean, self.image_std, self.channel_order),
            outputs=self.outputs,
            opset=self.opset,
            no_time_axis=self.no_time_axis,
            waive=self.waive,
            memory=self.memory and int(self.memory),
            decoding=Decoding(self.prompt, self.steps, self.state),
            target=Target(self.runtime, self.provider, python),
        )


def unlisted(given: dict[str, Any]) -> str | None:
    """As a caller's context, this lets a named provider have any option. A server holds to its list."""
    return "provider_option" if given.get("provider") or given.get("runtime") not in (None, DEFAULT_RUNTIME) else None


def first_problem(error: "ValidationError") -> tuple[str, str]:
    """The option that is wrong, and how."""
    problem = error.errors()[0]
    unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    message = "There is no such option" if unknown else problem["msg"]
    return ".".join(map(str, problem["loc"])), message.removeprefix("Value error, ")
