"""The chip schema: every size, rate and feature that lowering and timing may depend on."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from math import prod
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)
from pydantic.fields import FieldInfo

from npusim.base import limits, markup
from npusim.base.errors import ArgumentError, shown, unknown
from npusim.base.text import printable
from npusim.base.units import bytes_in, size_text

from .area import areas
from .packing import BITS, BYTES_PER_SCALE, MX_EXPONENTS


def _size(value: Any) -> Any:
    return bytes_in(value) if isinstance(value, str) else _not_bool(value)


def _bandwidth(value: Any) -> Any:
    return bytes_in(value, "/s") if isinstance(value, str) else _not_bool(value)


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _names(value: Any) -> Any:
    items = re.findall(r"""[^\s,;+|/&"'“”‘’()[\]{}]+""", value) if isinstance(value, str) else value
    return tuple(str(item).lower() for item in items) if isinstance(items, list | tuple) else value


def _shape(value: Any) -> Any:
    sides = re.split(r"\s*[x×*,]\s*", value.strip().lower()) if isinstance(value, str) else value
    allowed = [str(2**power) for power in range(2, 9)]
    if not isinstance(sides, list | tuple) or len(sides) != 3 or {*map(str, sides)} - {*allowed}:
        raise ValueError("must be m, n and k, each a power of 2 from 4 to 256, such as 32x32x16")
    return "x".join(map(str, sides))


_Number = BeforeValidator(_not_bool)
Size = Annotated[int, BeforeValidator(_size), Field(ge=0, le=2**50)]
Bandwidth = Annotated[float, BeforeValidator(_bandwidth), Field(ge=1e6, le=1e21)]
Cores = Annotated[int, _Number, Field(ge=1, le=limits.CORES)]
Rate = Annotated[float, _Number, Field(ge=1e-3, le=1e9)]
Delay = Annotated[float, _Number, Field(ge=0, le=1e9)]
Amount = Delay
Clock = Annotated[float, _Number, Field(ge=1, le=1e6)]
Share = Annotated[float, _Number, Field(ge=0.01, le=1)]
Feature = Literal[
    "coupled",  # the cube and the vector unit share a core
    "fixpipe",  # L0C goes straight to GM or L1
    "l0c_to_ub",
    "ub_to_l1",  # and back
    "nd2nz",
    "dn2nz",
    "plain_layouts",  # cube kernels take plain tensors, so no TransData is needed
    "conv3d",
    "vector_bf16",  # the vector unit computes in bfloat16, and casts between it and float16
    "saturate",  # casts clamp to the largest finite value
    "random_engine",  # dropout masks are drawn beside the cores
    "full_vector",  # the vector unit's shifts, broadcasts, 32-bit transposes and more
    "ragged_ub",  # copies between GM and UB need not be whole blocks
    "vector_integers",  # it computes, compares and selects in every integer type
    "int4",  # the cube multiplies it
    "mx",  # and MXFP8 and MXFP4, with buffers for their scales
    "free_l1_loads",  # copies from GM to L1 need not be whole blocks, and nd2nz takes any stride
]
# These came with another in the same generation, so a chip that has that one has them too.
_IMPLIED_BY = {
    "full_vector": "fixpipe",
    "ragged_ub": "fixpipe",
    "vector_integers": "vector_bf16",
    "free_l1_loads": "dn2nz",
}
Route = Literal[
    "1d_as_matmul",
    "2d_as_3d",
    "1x1_batch_1",
    "kernel_is_feature_map",
    "stride_is_kernel",
    "patches_as_1x1",
    "c04",
    "pre_dilation",
    "post_dilation",
]
CubeType = Literal[
    "float16", "bfloat16", "float32", "hf32", "float8_e4m3fn", "float8_e5m2", "hifloat8"
]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Cube(_Part):
    cores: Cores
    dtypes: Annotated[tuple[CubeType, ...], BeforeValidator(_names)]
    hf32_mantissa_bits: Annotated[int, _Number, Field(ge=1, le=22)]
    startup: Delay
    macs_16bit: Rate
    macs_8bit: Rate
    macs_4bit: Rate = 16384
    macs_hf32: Rate
    macs_fp32: Rate
    bias_size: Annotated[Size, Field(ge=64, le=limits.BUFFER_BYTES)] = 1024
    bias_rate: Rate = 32
    scale_rate: Rate = 32
    shape: Annotated[str, BeforeValidator(_shape)] = "16x16x16"


class Vector(_Part):
    cores: Cores
    least_cycles: Delay
    unary_rate: Rate
    binary_rate: Rate
    cast_elements: Rate
    sum_cycles_16bit: Rate
    sum_cycles_fp32: Rate
    transpose_cycles: Rate
    gather_cycles: Rate
    exp_cycles_16bit: Rate = 4
    exp_cycles_fp32: Rate = 2
    divide_cycles: Rate = 4
    broadcast_cycles: Rate = 1
    block_cycles_16bit: Rate = 7
    block_cycles_fp32: Rate = 1
    max_cycles: Rate = 7
    sort_elements: Rate = 2
    dependent_cycles: Delay = 0


class Operands(_Part):
    size: Annotated[Size, Field(ge=512, le=limits.BUFFER_BYTES)]


class Buffer(_Part):
    size: Annotated[Size, Field(ge=1024, le=limits.BUFFER_BYTES)]


class UnifiedBuffer(Buffer):
    bank_groups: Annotated[int, _Number, Field(ge=1, le=1024)]


class L2(_Part):
    size: Size
    line: Annotated[Size, Field(ge=1, le=65536)]
    read_bandwidth: Bandwidth
    write_bandwidth: Bandwidth


class Hbm(_Part):
    size: Annotated[Size, Field(ge=1)]
    bandwidth: Bandwidth
    mixed_efficiency: Share
    cube_core_rate: Rate = Field(1000, description="assumed: no limit but that of the path")
    latency_ns: Delay = 0
    efficiency: Share = 1
    usable: Share = 0.953  # by a step
    stack_size: Annotated[Size, Field(ge=1)] = 16 * 2**30
    stack_bandwidth: Bandwidth = 360e9


class Link(_Part):
    startup: Delay
    rate: Rate


_NOTHING_OVER = "vendor: its table of load3d's times leaves nothing over"


class Mte(_Part):
    ragged_burst_cycles: Delay
    atomic_factor: Annotated[float, _Number, Field(ge=1, le=1e3)]
    load3d_stride_cycles: Delay = Field(0, description=_NOTHING_OVER)
    load3d_cycles: Delay = Field(0, description=_NOTHING_OVER)
    transpose_startup: Delay
    load3d_pixel_cycles: Delay = 0


class Scalar(_Part):
    issue_cycles: Delay
    flags: Annotated[int, _Number, Field(ge=4, le=64)]
    cross_flag_cycles: Delay = 150
    setup_cycles: Delay = 0
    address_list_cycles: Delay = 0
    index_cycles: Delay = Field(0, description="assumed: within the issue of its transfer")


class Launch(_Part):
    base_ns: Delay
    cube_core_ns: Delay
    vector_core_ns: Delay
    cold_core_ns: Delay = 0


class Random(_Part):
    bandwidth: Bandwidth = 16e9  # of a mask with a bit for each element


class Host(_Part):
    op_us: Delay = Field(0, description="assumed: the total is then the device's time alone")


class Server(_Part):
    chips: Annotated[int, _Number, Field(ge=1, le=limits.CHIPS)] = 8
    link_bandwidth: Bandwidth = 18.4e9  # of one link, one way
    startup_us: Delay = 16
    task_us: Delay = 7
    staging: Annotated[Size, Field(ge=1024)] = 200 * 2**20  # each filling starts the tasks anew


class Fabric(_Part):
    bandwidth: Bandwidth = 22.5e9  # for each chip, one way
    latency_us: Delay = 1.5


class Energy(_Part):
    mac_fp16_pj: Amount = 0.78
    mac_bf16_pj: Amount = 0.64
    mac_hf32_pj: Amount = 0.9
    mac_fp32_pj: Amount = 1.83
    mac_8bit_pj: Amount = 0.49
    mac_4bit_pj: Amount = 0.25
    vector_16bit_pj: Amount = 1.8
    vector_32bit_pj: Amount = 3.6
    sram_pj: Amount = 0.875
    sram_growth_pj: Amount = 0.875
    noc_pj: Amount = 18.6
    hbm_pj: Amount = 67
    link_pj: Amount = 80
    static_w_per_mm2: Amount = 0.135
    nominal_mhz: Clock = 1800  # `make_chip` takes the chip's own clock
    voltage_exponent: Annotated[float, _Number, Field(ge=0, le=4)] = 0.5
    least_voltage: Share = 0.7


class Area(_Part):
    cube_mm2: Amount = 2.57
    vector_mm2: Amount = 0.7
    scalar_mm2: Amount = 0.04
    sram_mm2_per_mib: Amount = 1.41
    l2_mm2_per_tbps: Amount = 10
    hbm_mm2_per_tbps: Amount = 40
    rest_mm2: Amount = 155
    reference_mm2: Rate = 510
    shared_logic: Share = 0.75
    path_mm2: Amount = 0.2
    hbm_stack_mm2: Amount = 3
    link_mm2_per_tbps: Amount = 50


_MEMORIES = ("l0a", "l0b", "l0c", "l1", "ub", "l2", "hbm")


class Chip(_Part):
    """An accelerator. Get one from `load_chip`, and vary it with `replace`."""

    name: Annotated[str, AfterValidator(printable)]  # many messages quote it
    base: str | None = None
    clock_mhz: Clock
    features: Annotated[tuple[Feature, ...], BeforeValidator(_names)]
    routes: Annotated[tuple[Route, ...], BeforeValidator(_names)]
    cube: Cube
    vector: Vector
    l0a: Operands
    l0b: Operands
    l0c: Buffer
    l1: Buffer
    ub: UnifiedBuffer
    l2: L2
    hbm: Hbm
    gm_to_l1: Link
    nd2nz: Link
    gm_to_ub: Link
    ub_to_gm: Link
    l1_to_l0a: Link
    l1_to_l0b: Link
    l0c_to_gm: Link
    l0c_to_ub: Link
    ub_to_l1: Link
    mte: Mte
    scalar: Scalar
    launch: Launch
    random: Random = Random()
    host: Host = Host(op_us=0)
    server: Server = Server()
    network: Fabric = Fabric()
    energy: Energy = Energy()
    area: Area = Area()
    own: tuple[tuple[str, float], ...] = ()  # the values set for keys that users have declared

    def __repr__(self) -> str:
        return f"<Chip {self.name}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        peak = macs_per_cycle(self, "float16") * self.cube.cores * self.clock_mhz / 1e6
        rows = [
            (
                "cores",
                f"{self.cube.cores} cube, {self.vector.cores} vector, {self.clock_mhz:g} MHz",
            ),
            ("cube", f"{peak:,.0f} TMAC/s in float16; takes {', '.join(cube_types(self))}"),
            *((name.upper(), size_text(getattr(self, name).size)) for name in _MEMORIES),
            ("HBM bandwidth", f"{self.hbm.bandwidth / 1e9:,.0f} GB/s"),
            ("area", f"{self.area_mm2:,.0f} mm²"),
        ]
        keys = markup.table("", ["key", "value"], parameters(self).items())
        return markup.table(self.name, ["", ""], rows) + markup.folded("every key", keys)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Chips are keys of many caches. Of the numbers alone, so that it holds in any process."""
        return hash(tuple(v for v in parameters(self).values() if isinstance(v, int | float)))

    def has(self, feature: Feature) -> bool:
        """Whether `features` names it, or one that implies it."""
        return feature in self.features or _IMPLIED_BY.get(feature) in self.features

    @cached_property
    def area_mm2(self) -> float:
        """A first-order estimate of the compute die."""
        return sum(areas(self).values())

    def __getitem__(self, key: str) -> Any:
        return (_DECLARED | parameters(self))[chip_key(key)]

    def replace(self, changes: Mapping[str, Any]) -> "Chip":
        """A copy with some keys changed, such as `{"l1.size": "1MiB"}`."""
        if not isinstance(changes, Mapping):
            raise ArgumentError(f"changes is {shown(changes)}, but must map chip keys to values")
        own = {chip_key(key): value for key, value in changes.items() if not is_dropped(key)}
        return make_chip(self.name, self.base, parameters(self) | own)


def _fields() -> Iterator[tuple[str, FieldInfo]]:
    for name, field in Chip.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Part):
            for inner, own in field.annotation.model_fields.items():
                yield f"{name}.{inner}", own
        elif name not in ("name", "base", "own"):
            yield name, field


_FIELDS = dict(_fields())
KEYS = tuple(_FIELDS)
# Where the default comes from, for each key that no preset sets.
DEFAULT_SOURCES = {key: field.description for key, field in _FIELDS.items() if field.description}


_DECLARED: dict[str, float] = {}  # by the user's instructions, with their defaults


def declare_key(key: object, default: object) -> None:
    if not isinstance(key, str) or key in KEYS or not re.fullmatch(r"[a-z]\w*\.[a-z0-9_]+", key):
        raise ArgumentError(
            f'a new chip key is {shown(key)}, but must be like "vector.gelu_cycles", in small '
            "letters, and not one that chips have already"
        )
    _DECLARED[key] = _own_value(key, default)


def _own_value(key: str, value: object) -> float:
    try:
        return TypeAdapter(Amount).validate_python(value)
    except ValidationError:
        raise ArgumentError(
            f"{key} is {shown(value)}, but must be a number from 0 to 1e9"
        ) from None


def chip_keys() -> tuple[str, ...]:
    """With those that users have declared."""
    return (*KEYS, *_DECLARED)


def is_dropped(key: object, where: str = "") -> bool:
    """Whether it is the key that stored chips may have and the model lacks. If so, it says so."""
    dropped = str(key).strip().lower() == "scalar.tiling_cycles"
    if dropped:
        warnings.warn(
            f"{where}scalar.tiling_cycles is left out: tiling costs a core nothing. See "
            "launch.cold_core_ns, scalar.address_list_cycles and mte.ragged_burst_cycles",
            stacklevel=3,
        )
    return dropped


def chip_key(key: object) -> str:
    name = str(key).strip().lower()
    if name not in _FIELDS and name not in _DECLARED:
        raise unknown("chip key", key, chip_keys())
    return name


def parameters(chip: Chip) -> dict[str, Any]:
    """Every key of the chip with its value."""
    values: dict[str, Any] = {}
    for key in KEYS:
        part, _, inner = key.partition(".")
        values[key] = getattr(getattr(chip, part), inner) if inner else getattr(chip, part)
    return values | dict(chip.own)


def make_chip(name: str, base: str | None, values: Mapping[str, Any]) -> Chip:
    tree: dict[str, Any] = {"name": name, "base": base}
    values = {"energy.nominal_mhz": values.get("clock_mhz"), **values}
    tree["own"] = [(key, _own_value(key, values[key])) for key in sorted(values.keys() - _FIELDS)]
    for key in KEYS:
        part, _, inner = key.partition(".")
        if key in values:
            (tree.setdefault(part, {}) if inner else tree)[inner or part] = values[key]
        elif _FIELDS[key].is_required():
            raise ArgumentError(f'{key} is missing; give it, or start from base = "ascend910b2"')
    try:
        chip = Chip.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        rule = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise ArgumentError(f"{key} is {shown(values[key])}, but {rule}") from None
    _check_features(chip.features)
    return chip


def _check_features(features: tuple[Feature, ...]) -> None:
    have = set(features)
    if "plain_layouts" in have and not have >= {"nd2nz", "dn2nz", "fixpipe"}:
        raise ArgumentError("features has plain_layouts, which also needs nd2nz, dn2nz and fixpipe")
    if "fixpipe" not in have and not have >= {"coupled", "l0c_to_ub"}:
        raise ArgumentError("features has no way out of L0C: add fixpipe, or coupled and l0c_to_ub")


def buffer_size(chip: Chip, memory: str) -> int:
    name, _, part = memory.partition(" ")
    size: int = chip.cube.bias_size if name == "bias" else getattr(chip, name).size
    return size // BYTES_PER_SCALE if part == "scales" else size


def per_cycle(chip: Chip, bandwidth: float) -> float:
    """A bandwidth in bytes per cycle."""
    return bandwidth / (chip.clock_mhz * 1e6)


def launch_cycles(chip: Chip, unit: str, cores: Any, cold: bool = True) -> Any:
    """What starting a kernel on `cores` cores (a number or an array of them) costs.

    It is `cold` unless its code is in L2. The cores then fetch that code, and take turns.
    """
    each = chip.launch.vector_core_ns if unit == "vector" else chip.launch.cube_core_ns
    fetching = cold * chip.launch.cold_core_ns * cores
    return (chip.launch.base_ns + each * (cores - 1) + fetching) * chip.clock_mhz / 1000


def usable_bytes(chip: Chip) -> int:
    """Of the HBM, by a step."""
    return round(chip.hbm.size * chip.hbm.usable)


def vectors_per_cube(chip: Chip) -> int:
    """The vector cores in a group of a mix kernel."""
    return max(1, chip.vector.cores // chip.cube.cores)


@cache
def _sides(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("x")))


def cube_types(chip: Chip) -> tuple[str, ...]:
    """Every generation multiplies int8 too."""
    return (
        *chip.cube.dtypes,
        "int8",
        *["int4"] * chip.has("int4"),
        *[*MX_EXPONENTS] * chip.has("mx"),
    )


def cube_sides(chip: Chip) -> tuple[int, ...]:
    """m, n and k, the last in 16-bit elements."""
    return _sides(chip.cube.shape)


def macs_per_cycle(chip: Chip, dtype: str) -> float:
    """One cube core's peak. The chip's rates are those of a 16x16x16 cube."""
    cube = chip.cube
    if dtype in ("float16", "bfloat16"):
        rate = cube.macs_16bit
    elif BITS.get(dtype) == 4:
        rate = cube.macs_4bit
    else:
        rate = {"hf32": cube.macs_hf32, "float32": cube.macs_fp32}.get(dtype, cube.macs_8bit)
    return rate * prod(cube_sides(chip)) / 16**3
