"""The collectives of torch.distributed as ops of ours. None of them reaches the process group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode

from npusim.base.errors import ArgumentError, shown
from npusim.isa.links import Group
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    ReduceScatter,
    SumBucket,
)
from npusim.ops.operators.op import Value

from .overrides import define
from .site import BOUND, FROM_OTHER_RANKS, Site, by_name

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_KINDS: dict[str, type[Collective]] = {
    op.kind: op for op in (AllReduce, AllGather, ReduceScatter, AllToAll)
}


def group_of(group: Any) -> Group:
    """Of a process group, its name, or the box in which the dispatcher hands it over."""
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    ranks = sorted(dist.get_process_group_ranks(group))
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    found = Group(len(ranks), stride, dist.get_world_size())
    if list(found.members(ranks[0])) != ranks:
        raise ArgumentError(
            f"a process group has the ranks {shown(ranks)}, but they must lie as along one axis "
            "of a device mesh, such as [0, 1, 2, 3] or [0, 4, 8]"
        )
    return found


class Among(NamedTuple):
    """The collectives of one group, on traced tensors."""

    group: Group
    blocking: bool = False
    kept: bool = True
    stream: str = "communication"

    def run(self, kind: str, *tensors: Any) -> list[Any]:
        if self.group.ranks == 1:
            return [tensor.clone() for tensor in tensors]
        return list(_OP(tensors, kind, *self.group, self.blocking, self.kept, self.stream))

    def reduced(self, tensors: Sequence[Any]) -> list[Any]:
        """Those of one type go in one collective."""
        found: dict[int, Any] = {}
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            places = [at for at, tensor in enumerate(tensors) if tensor.dtype == dtype]
            results = self.run("all_reduce", *(tensors[at] for at in places))
            found |= zip(places, results, strict=True)
        return [found[at] for at in range(len(tensors))]

    def flat(self, kind: str, x: Any) -> Any:
        """The links see only elements, whatever the axes."""
        if kind != "all_gather" and x.numel() % self.group.ranks:
            raise ArgumentError(
                f"the input of {kind} has shape {tuple(x.shape)}, but must split evenly among "
                f"{self.group.ranks} ranks; pad it"
            )
        return self.run(kind, x.reshape(-1))[0]

    def into(self, kind: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Each side is one tensor, or one for each rank."""
        for side in (inputs, outputs):
            sizes = [tensor.numel() for tensor in side]
            _require_even(kind, sizes)
            if len(side) not in (1, self.group.ranks):
                raise ArgumentError(
                    f"{kind} is given {len(side)} tensors, but its group has {self.group.ranks} "
                    "ranks"
                )
        joined = inputs[0] if len(inputs) == 1 else torch.cat([x.reshape(-1) for x in inputs])
        result, room = self.flat(kind, joined), sum(output.numel() for output in outputs)
        if (result.numel(), result.dtype) != (room, outputs[0].dtype):
            raise ArgumentError(
                f"the output of {kind} has {room:,} elements of {outputs[0].dtype}, but "
                f"{self.group.ranks} ranks give {result.numel():,} of {result.dtype}"
            )
        parts = [result] if len(outputs) == 1 else result.view(len(outputs), -1).unbind()
        for output, part in zip(outputs, parts, strict=True):
            output.copy_(part.view(output.shape))


def _require_even(kind: str, sizes: Sequence[int]) -> None:
    if len(set(sizes)) > 1:
        raise ArgumentError(
            f"{kind} has parts of sizes {shown(list(sizes))}, but only equal parts are timed; pad "
            "them to one size"
        )


def _in_place(among: Among, tensors: Sequence[Any], *_: Any) -> Any:
    for tensor, result in zip(tensors, among.reduced(tensors), strict=True):
        tensor.copy_(result)
    return tensors


def _into(kind: str) -> Callable[..., Any]:
    """For an output and an input, or for lists of them. Each may be a list over the ranks."""

    def listed(thing: Any) -> Sequence[Any]:
        return [thing] if torch.is_tensor(thing) else thing

    def call(among: Among, outputs: Any, inputs: Any, *_: Any) -> Any:
        for output, given in zip(listed(outputs), listed(inputs), strict=True):
            among.into(kind, listed(output), listed(given))
        return outputs

    return call


def _all_to_all(among: Among, outputs: Sequence[Any], inputs: Sequence[Any], *_: Any) -> Any:
    among.into("all_to_all", outputs, inputs)
    return outputs


def _all_to_all_into(among: Among, output: Any, x: Any, _group: Any, *splits: Any) -> None:
    among.into("all_to_all", [output], [_evenly_split(among, x, *splits[:2])])


def _evenly_split(among: Among, x: Any, *splits: Sequence[int]) -> Any:
    rows = _rows("all_to_all", x, among)
    for sizes in splits:
        if sizes and list(sizes) != [rows] * among.group.ranks:
            raise ArgumentError(
                f"all_to_all has the split sizes {shown(list(sizes))}, but only equal parts are "
                f"timed: {among.group.ranks} of {rows}; pad them to one size"
            )
    return x


def _rows(kind: str, x: Any, among: Among) -> int:
    if not x.ndim or len(x) % among.group.ranks:
        raise ArgumentError(
            f"the input of {kind} has shape {tuple(x.shape)}, but its first axis must be a "
            f"multiple of the group's {among.group.ranks} ranks"
        )
    return len(x) // among.group.ranks


def _barrier(among: Among, *_: Any) -> None:
    among.reduced([torch.zeros(1)])


def _gathered(among: Among, x: Any, *_: Any) -> Any:
    rows = among.group.ranks * (len(x) if x.ndim else 1)
    return among.flat("all_gather", x).view(rows, *x.shape[1:])


def _scattered(among: Among, x: Any, *_: Any) -> Any:
    rows = _rows("reduce_scatter", x, among)
    return among.flat("reduce_scatter", x).view(rows, *x.shape[1:])


def _exchanged(among: Among, x: Any, *splits: Any) -> Any:
    return among.flat("all_to_all", _evenly_split(among, x, *splits[:2])).view(x.shape)


def _resharded(among: Among, x: Any, gather_axis: int, shard_axis: int, *_: Any) -> Any:
    parts = torch.stack(x.chunk(among.group.ranks, shard_axis))
    return torch.cat(_exchanged(among, parts).unbind(), gather_axis)


def _each(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda among, tensors, *_: [call(among, tensor) for tensor in tensors]


def _out(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda among, x, *_, out: out.copy_(call(among, x).view(out.shape))


# A broadcast is a scatter and an all-gather, and a reduce is a reduce-scatter and a gather. So
# each keeps its root's links as busy as an all-reduce does.
_CALLS = by_name(
    {
        "allreduce_ allreduce_coalesced_ all_reduce_coalesced_ reduce_": _in_place,
        "allgather_ _allgather_base_ allgather_into_tensor_coalesced_": _into("all_gather"),
        "reduce_scatter_ _reduce_scatter_base_": _into("reduce_scatter"),
        "reduce_scatter_tensor_coalesced_": _into("reduce_scatter"),
        "alltoall_": _all_to_all,
        "alltoall_base_": _all_to_all_into,
        "barrier": _barrier,
        "all_reduce broadcast": lambda among, x, *_: among.reduced([x])[0],
        "all_reduce_ broadcast_": lambda among, x, *_: (
            _in_place(among, [x])[0] if torch.is_tensor(x) else _in_place(among, x)
        ),
        "all_reduce_coalesced": lambda among, tensors, *_: among.reduced(tensors),
        "all_gather_into_tensor": _gathered,
        "all_gather_into_tensor_coalesced": _each(_gathered),
        "all_gather_into_tensor_out": _out(_gathered),
        "reduce_scatter_tensor": _scattered,
        "reduce_scatter_tensor_coalesced": _each(_scattered),
        "reduce_scatter_tensor_out": _out(_scattered),
        "all_to_all_single": _exchanged,
        "shard_dim_alltoall": _resharded,
    }
)


class Collectives(TorchDispatchMode):  # type: ignore[misc]
    """`keeps` tells whether a collective now runs even if nothing reads its result."""

    def __init__(self, keeps: Callable[[], bool]) -> None:
        super().__init__()
        self._keeps = keeps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if any(hasattr(kind, "_op_dispatcher") for kind in types):
            return NotImplemented  # a DTensor comes back with ops on its shard
        with torch._C.DisableTorchFunction():
            if func.namespace not in _NAMESPACES:
                return func(*args, **kwargs)
            if name == "wait_tensor":  # the first op that reads it waits
                return args[0]
            if name not in _CALLS:
                raise ArgumentError(
                    f"the step calls torch.distributed's {name.strip('_')}, which is not timed; "
                    "capture takes all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, "
                    "reduce and barrier"
                )
            return self._call(func, _CALLS[name], args, kwargs)

    def _call(self, func: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        schema = func._schema
        given = {own.name: own.default_value for own in schema.arguments}
        given |= zip(given, args, strict=False)
        group = group_of(given.get("process_group", given.get("group_name")))
        among = Among(group, blocking=not given.get("async_op", True), kept=self._keeps())
        result = call(among, *args, **kwargs)
        if func.namespace != "c10d":
            return result
        work = FakeWork().boxed()
        return work if len(schema.returns) == 1 else (result, work)


def _shapes(tensors: Sequence[Any], kind: str, ranks: int, *_: Any) -> list[Any]:
    op = _KINDS[kind](ranks)
    return [tensor.new_empty(op._shape(tensor.shape)) for tensor in tensors]


def _rule(site: Site, values: Sequence[Value], kind: str, *settings: Any) -> Any:
    names = ("ranks", "stride", "chips", "blocking", "kept", "stream")
    make = SumBucket if len(values) > 1 else _KINDS[kind]
    op = make(**dict(zip(names, settings, strict=True)))
    # The links add no unsigned bytes, but take as long for signed ones.
    is_unsigned = values[0].dtype in ("bool", "uint8") and kind in ("all_reduce", "reduce_scatter")
    return site.draft.apply(op, *(cast_to(x, "int8") if is_unsigned else x for x in values))


_OP = define(
    "collective(Tensor[] tensors, str kind, int ranks, int stride, int chips, bool blocking, "
    "bool kept, str stream) -> Tensor[]",
    _shapes,
    _shapes,
)
BOUND[_OP] = _rule
FROM_OTHER_RANKS.add(_OP)
