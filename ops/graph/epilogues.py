"""Fusion across units: a vector kernel joins the cube kernel before it, where that is faster."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from npusim.isa.code import Code, Kernel

from ..kernels.compiler.body import operand_name
from ..kernels.compiler.kernel import VectorPlan
from ..kernels.cube.skeleton import CubePlan
from ..kernels.lowering import Lowering
from ..kernels.tiles.epilogue import EpiloguePlan, can_follow, with_epilogue
from ..kernels.tiles.strips import Epilogue

RESULTS = ("c", "dst")  # what the matmul and convolution kernels call theirs


def join_epilogues(lowering: Lowering, lasting: Collection[str]) -> None:
    """`lasting` are the tensors that are needed after the last kernel."""
    kernels: dict[int, Kernel] = dict(enumerate(lowering.kernels))
    users = defaultdict(list)  # the places of each tensor's kernels
    for place, kernel in kernels.items():
        for name in set(kernel.tensors.values()):
            users[name].append(place)
    faster: dict[tuple[Code, Code], bool] = {}
    for place, cube in enumerate(lowering.kernels):
        local = next((name for name in RESULTS if name in cube.tensors), None)
        if local is None or not isinstance(cube.code.plan, CubePlan):
            continue
        if not lowering.reused.isdisjoint(cube.tensors.values()):  # so it cannot run any later
            continue
        result = cube.tensors[local]
        first, *readers = users[result]
        vector = kernels.get(readers[0]) if first == place and readers else None
        if (
            vector is None
            or not isinstance(vector.code.plan, VectorPlan)
            or (vector.phase, vector.section) != (cube.phase, cube.section)
        ):
            continue
        names = list(vector.tensors.values())
        if any(names.count(name) > 1 for name in lowering.reused.intersection(names)):
            continue  # in place, one vector core would read a row while the other writes it
        keeps = len(readers) > 1 or result in lasting
        joined = _joined(lowering, cube, local, vector, keeps)
        if joined is None:
            continue
        if (joined.code, vector.code) not in faster:
            apart = lowering.cycles([cube, vector])
            faster[joined.code, vector.code] = lowering.cycles([joined]) < apart
        if faster[joined.code, vector.code]:
            del kernels[place]
            kernels[readers[0]] = joined
    lowering.kernels = list(kernels.values())


def _joined(
    lowering: Lowering, cube: Kernel, local: str, vector: Kernel, keeps: bool
) -> Kernel | None:
    assert isinstance(vector.code.plan, VectorPlan)
    formula, result = vector.code.plan.layout.space.formula, cube.tensors[local]
    sources = [n for n in range(len(formula.operands)) if vector.tensors[operand_name(n)] == result]
    epilogue = Epilogue(formula, sources[0], local, lowering.tensors[result], keeps)
    if (
        len(sources) > 1
        or formula.operands[sources[0]].term is not None
        or not can_follow(epilogue)
    ):
        return None
    name = f"FusionOp_{cube.name}_{vector.name.removeprefix('FusionOp_')}"
    code = with_epilogue(name, lowering.chip, cube.code, epilogue)
    if code is None or len(code.cores_of("vector")) > lowering.chip.vector.cores:
        return None
    tensors = {**cube.tensors, **vector.tensors}
    assert isinstance(code.plan, EpiloguePlan)
    if not keeps and (code.plan.is_direct or not code.vectors):  # it never reaches GM
        tensors = {own: tensor for own, tensor in tensors.items() if tensor != result}
    return replace(cube, code=code, tensors=tensors)
