"""Decoding, 8-bit and expert calls against silicon: python -m benchmarks.llm_calls [--rows] [CALL]

Each is captured from PyTorch with `fuse`, but for the MX product, which PyTorch lacks on a CPU.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import npusim
from npusim import TensorSpec, ops
from npusim.traces import trust
from npusim.traces.tables import text_table

from .many_chips import rows_of

Row = Mapping[str, str]
Shapes = Sequence[tuple[int, ...]]
Call = tuple[Callable[..., Any], Sequence[torch.Tensor]]
_GENERATIONS = {"ascend910b2": "910B", "ascend950": "950"}
_MX_CHIP = {"cube.cores": 32, "vector.cores": 64, "clock_mhz": 1650}  # on which it was measured


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _quantised(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    return (x / scale).round().to(torch.int8), scale


def _quant_matmul(shapes: Shapes, dtype: torch.dtype) -> Call:
    inputs = map(_empty, shapes, (torch.int8, torch.int8, torch.float32))
    return lambda x, w, scales: (torch._int_mm(x, w) * scales).to(dtype), list(inputs)


def _linear_w8a8(shapes: Shapes, dtype: torch.dtype) -> Call:
    def linear(x: torch.Tensor, w: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows, scale = _quantised(x)
        return (torch._int_mm(rows, w.T) * scales * scale).to(dtype)

    return linear, [*map(_empty, (*shapes, shapes[1][:1]), (dtype, torch.int8, torch.float32))]


def _weight_quant_matmul(shapes: Shapes, dtype: torch.dtype) -> Call:
    x, (k, n) = shapes
    return torch._weight_int8pack_mm, [*map(_empty, (x, (n, k), (n,)), (dtype, torch.int8, dtype))]


def _grouped_matmul(shapes: Shapes, dtype: torch.dtype, transposed: int = 0) -> Call:
    def product(x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(x, w.mT if transposed else w, ends)

    return product, [*map(_empty, (*shapes, shapes[1][:1]), (dtype, dtype, torch.int32))]


def _attention(shapes: Shapes, dtype: torch.dtype, causal: int = 0) -> Call:
    from torch.nn.attention.bias import causal_lower_right

    (_, queries, *_), (_, keys, *_) = shapes
    after_cache = causal and queries < keys
    mask = causal_lower_right(queries, keys)._materialize() if after_cache else None

    def attend(*given: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in given)
        is_causal = bool(causal and not after_cache)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    return attend, [_empty(shape, dtype) for shape in (*shapes, shapes[1])]


def _experts(shapes: Shapes, dtype: torch.dtype, top_k: int, ep: int = 1) -> Call:
    """A chip that has one of `ep` parts of the experts gets that share of the rows."""
    (tokens, hidden), (count, _, wide) = shapes
    tokens //= ep

    def experts(rows: Any, up: Any, down: Any, ends: Any, weights: Any) -> torch.Tensor:
        gate, values = torch._grouped_mm(rows, up, ends).chunk(2, -1)
        y = torch._grouped_mm(F.silu(gate) * values, down, ends)
        return (y.view(tokens, top_k, hidden) * weights).sum(1)

    sizes = (tokens * top_k, hidden), shapes[1], (count, wide // 2, hidden), (count,)
    types = dtype, dtype, dtype, torch.int32
    return experts, [*map(_empty, sizes, types), _empty((tokens, top_k, 1), dtype)]


def _experts_w8a8(shapes: Shapes, dtype: str, top_k: int, ep: int = 1) -> npusim.Network:
    """As a language model has them; PyTorch has no grouped matmul of integers."""
    from npusim.ops.graph.draft import Draft
    from npusim.ops.graph.network import network_of
    from npusim.ops.operators.language import SwiGlu
    from npusim.ops.operators.quantised_linear import QuantLinear

    (tokens, hidden), (count, _, wide), draft = *shapes, Draft()
    tokens //= ep

    def given(shape: Sequence[int], own: str) -> Any:
        return draft.input(f"input{len(draft.inputs)}", TensorSpec(shape, own))

    def linear(x: Any, outputs: int) -> Any:
        w, scales = given((count, outputs, x.shape[1]), "int8"), given((count, outputs), "float32")
        return QuantLinear("w8a8")(x, w, scales, None, ends)

    ends = given((count,), "int32")
    y = linear(SwiGlu()(linear(given((tokens * top_k, hidden), dtype), wide)), hidden)
    y = ops.Mul()(ops.Reshape((tokens, top_k, hidden))(y), given((tokens, top_k, 1), dtype))
    draft.outputs["output0"] = ops.ReduceSum(1)(y).name
    return network_of(draft, "experts", fuse=True)


_CALLS: dict[str, Callable[..., Call]] = {
    "linear": lambda shapes, dtype: (F.linear, [_empty(shape, dtype) for shape in shapes]),
    "dynamic_quant": lambda shapes, dtype: (_quantised, [_empty(shapes[0], dtype)]),
    "quant_matmul": _quant_matmul,
    "linear_w8a8": _linear_w8a8,
    "weight_quant_matmul": _weight_quant_matmul,
    "grouped_matmul": _grouped_matmul,
    "prefill_attention": _attention,
    "decode_attention": _attention,
    "moe_experts": _experts,
}


def simulated(row: Row) -> npusim.Result:
    shapes = [tuple(map(int, word.split("x"))) for word in row["shapes"].split()]
    options = {key: int(n) for key, n in (word.split("=") for word in row["options"].split())}
    chip, call = npusim.load_chip(row["chip"]), row["call"]
    if call == "mx_matmul":
        (m, k), (_, n) = shapes
        specs = [
            TensorSpec(s, "uint8") for s in ((m, k // 2), (n, k // 2), (n, k // 32), (m, k // 32))
        ]
        op = ops.QuantMatMul(True, row["dtype"], "mxfp4")
        return npusim.run(op, *specs, chip=chip.replace(_MX_CHIP))
    if call == "moe_experts_w8a8":
        network = _experts_w8a8(shapes, row["dtype"], **options)
    else:
        function, inputs = _CALLS[call](shapes, getattr(torch, row["dtype"]), **options)
        network = npusim.pytorch.capture(function, inputs, backward=False, fuse=True)
    assert not network.skipped
    return npusim.run(network, chip=chip, l2=row["l2"])


class Point(NamedTuple):
    row: Row
    result: npusim.Result

    @property
    def ratio(self) -> float:
        return self.result.time_us / float(self.row["time_us"])


def points(call: str = "") -> list[Point]:
    return [Point(row, simulated(row)) for row in rows_of("llm_calls") if call in row["call"]]


def checked_kinds() -> dict[str, dict[str, float]]:
    """For each generation, the weighted error of the calls in which each kind takes longest."""
    groups: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for point in points():
        longest = max(point.result.kernels, key=lambda kernel: kernel.cycles)
        if not trust.is_fused(longest.name):
            groups[_GENERATIONS[point.row["chip"]], longest.name].append(point)
    kinds: dict[str, dict[str, float]] = defaultdict(dict)
    for (generation, kind), own in sorted(groups.items()):
        measured = [float(point.row["time_us"]) for point in own]
        off = sum(abs(point.ratio - 1) * us for point, us in zip(own, measured, strict=True))
        kinds[generation][kind] = round(off / sum(measured), 2)
    return kinds


def main(words: Sequence[str]) -> None:
    found = points(next((word for word in words if word != "--rows"), ""))
    by_call: dict[tuple[str, str], list[float]] = defaultdict(list)
    for point in found:
        by_call[point.row["call"], point.row["chip"]].append(point.ratio)
        if "--rows" in words:
            kernels = (f"{k.name} {k.time_us:.0f}" for k in point.result.kernels)
            print(f"{point.ratio:.2f}", *point.row.values(), "|", *kernels)
    groups = sorted(by_call.items()) + [(("all", ""), [point.ratio for point in found])]
    cells = [
        [
            *key,
            str(len(own)),
            f"{median(abs(x - 1) for x in own):.0%}",
            f"{min(own):.2f}",
            f"{max(own):.2f}",
        ]
        for key, own in groups
    ]
    header = ["call", "chip", "rows", "median error", "least", "most"]
    print(text_table(header, cells, header[:2]))


if __name__ == "__main__":
    main(sys.argv[1:])
