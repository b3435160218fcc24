"""One row of a profile: a task, its tensors, and the engine that ran it."""

import re
from functools import lru_cache
from math import prod
from typing import NamedTuple

from npusim.base.errors import ArgumentError
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec

AI_CORE, AI_CPU, COMMUNICATION, DSA = "ai_core", "ai_cpu", "communication", "dsa"
# Collectives also run on the AI cores or the AI CPU, and some are fused with a matmul. Their time
# is mostly spent waiting for other chips, so the type decides before the label does.
_COLLECTIVE = re.compile(
    r"^(hcom|hccl|lccl|moedistribute|distributebarrier|notifydispatch|dispatchffncombine)"
    r"|^moe(dispatch|combine)normal|^(send|receive|recv|broadcast)(aicpukernel)?$"
    r"|allreduce|allgather|reducescatter|allto?all|batchsendrecv|neighborexchange"
)
_ENGINES = {
    AI_CORE: re.compile(r"(kernel)?(ai(vector)?core|ai[cv](sqe)?$|mix|vector|ffts)"),
    AI_CPU: re.compile(r"(kernel)?aicpu"),
    COMMUNICATION: re.compile(r"communication|hccl|ccu"),
    DSA: re.compile(r"dsa"),
}
_DTYPES = {name.upper(): name for name in SIZES} | {
    "FLOAT": "float32",
    "BF16": "bfloat16",
    "HALF": "float16",
    "FLOAT8_E4M3": "float8_e4m3fn",
    "FLOAT8_E8M0": "uint8",
    "UINT16": "int16",
    "UINT32": "int32",
    "UINT64": "int64",
}


@lru_cache(maxsize=4096)  # following L2 asks some twenty times for each row
def _nbytes(shape: tuple[int, ...], dtype: str) -> int:
    if "INT4" in dtype or "FLOAT4" in dtype:
        return prod(shape) // 2
    return prod(shape) * SIZES.get(_DTYPES.get(dtype.removeprefix("DT_"), ""), 0)


class Stored(NamedTuple):
    """A tensor as the profile records it."""

    shape: tuple[int, ...]  # of its storage
    dtype: str
    format: str  # without what follows a colon
    groups: int = 1  # that, for FRACTAL_Z

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def type(self) -> str:
        """Ours of that size, which is all that the time depends on."""
        name = self.dtype.removeprefix("DT_")
        if name not in _DTYPES:
            raise ArgumentError(f"{self.dtype} is not a type that we simulate")
        return _DTYPES[name]

    @property
    def nbytes(self) -> int:
        return _nbytes(self.shape, self.dtype)

    @property
    def is_float(self) -> bool:
        return any(word in self.dtype for word in ("FLOAT", "BF16", "HALF"))

    @property
    def is_given(self) -> bool:
        """An optional tensor that was left out still has its place in the list."""
        return self.dtype.removeprefix("DT_") not in ("", "UNDEFINED")

    @property
    def is_recorded(self) -> bool:
        """Some kernels list a tensor that was left out with a type, but with no shape."""
        return self.is_given and bool(self.shape) and self.size > 0

    @property
    def is_fractal(self) -> bool:
        return self.format.startswith("FRACTAL") or "C0" in self.format

    @property
    def spec(self) -> TensorSpec:
        """Its storage, as a plain tensor."""
        return TensorSpec(self.shape, self.type, "ND")


class Routing(NamedTuple):
    """What a router's shapes tell."""

    rows: int  # tokens times the experts that each chooses
    experts: int  # on all ranks


class Launch(NamedTuple):
    line: int
    name: str
    type: str
    time_us: float
    cores: int
    hf32: bool
    inputs: tuple[Stored, ...]
    outputs: tuple[Stored, ...]
    core: str = ""  # its Accelerator Core, such as MIX_AIV or DSA_SQE, if the profile tells
    routing: Routing | None = None  # of a grouped matmul, from the router before it

    @property
    def engine(self) -> str:
        """AI_CORE, AI_CPU, COMMUNICATION, DSA, or else the profile's own word, such as dvpp."""
        return _engine(self.type or self.name, self.core)


@lru_cache(maxsize=4096)
def _engine(kind: str, core: str) -> str:
    kind, label = (re.sub(r"[\W_]", "", text.lower()) for text in (kind, core))
    if _COLLECTIVE.search(kind):
        return COMMUNICATION
    if not label:
        return DSA if kind.startswith("dsa") else AI_CPU if kind == "getnext" else AI_CORE
    return next((name for name, labels in _ENGINES.items() if labels.match(label)), core.lower())
