"""Calls that hand a tensor's values to Python, or whose shapes depend on them.

They go the way that the known values go, and the network keeps a check of that.
"""

import contextlib
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map_only

from npusim.base.errors import ArgumentError
from npusim.ops.operators.checks import CheckValue

from .known import Known, Source

if TYPE_CHECKING:
    from .recording import Recorder

_A = torch.ops.aten
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[2]) + "/",
    contextlib.__file__,
)
_MASKED = (_A.index, _A.index_put, _A.index_put_, _A._index_put_impl)


class NeedsValues(ArgumentError):
    """A branch or a shape depends on values that are not known."""


def users_frame(frames: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary:
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return (theirs or frames)[-1]


def users_line() -> str:
    """Without its folder, as a saved network holds it."""
    frame = users_frame(traceback.extract_stack())
    return f"{Path(frame.filename).name}, line {frame.lineno}"


def needs_values(frames: Sequence[traceback.FrameSummary]) -> NeedsValues:
    line = users_frame(frames)
    return NeedsValues(
        f"{line.filename}, line {line.lineno}: `{line.line}` makes a branch or a shape depend on "
        "values that a captured step does not have, such as those that follow from a parameter or "
        "lie on the meta device; use torch.where or a mask, or time a real run with "
        "offload(step=True)"
    )


class Branches:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the call returns, or NotImplemented if it needs no values."""
        packet = func.overloadpacket
        if packet in _MASKED:
            return self._index(func, *args, **kwargs)
        if packet in (_A._local_scalar_dense, _A.item):
            return self._number(args[0])
        if packet is _A.is_nonzero:
            return bool(self._number(args[0]))
        if packet is _A.equal:
            with self._recorder:
                return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        if packet is _A.allclose:
            with self._recorder:
                return bool(torch.isclose(*args, **kwargs).all())
        if torch.Tag.dynamic_output_shape not in func.tags or packet is _A._ctc_loss:
            return NotImplemented
        call = self._recorder.call_of(func, args, kwargs)
        if call and Source.GIVEN not in call.source:
            return tree_map_only(torch.Tensor, self._recorder.constant, self._get(call))
        with self._recorder:
            if func is _A.nonzero.default:
                return (
                    torch.stack(self._places(args[0]), 1) if args[0].ndim else self._of_one(args[0])
                )
            if func is _A.masked_select.default:
                x, mask = torch.broadcast_tensors(*args)
                return x.reshape(-1)[self._places(mask.reshape(-1))[0]]
            if func is _A.repeat_interleave.Tensor:
                return self._repeats(*args, **kwargs)
        return self._recorder.stand_in(func, args, kwargs, self._get(call))

    def _get(self, known: Known | None) -> Any:
        # A decomposition's own look at the inputs would tie the step to values for no reason.
        may_look = known and not (self._recorder.is_decomposing and Source.GIVEN in known.source)
        if known and may_look and (found := known.get_if_small()) is not None:
            return found
        raise needs_values(traceback.extract_stack())

    def _number(self, tensor: Any) -> Any:
        known = self._recorder.known(tensor)
        number = self._get(known).item()
        if known and known.source and Source.DRAW not in known.source:
            self._recorder.draft.apply(
                CheckValue(number, users_line()), self._recorder.value(tensor)
            )
        return number

    def _of_one(self, mask: Any) -> Any:
        return torch.zeros(int(bool(mask)), 0, dtype=torch.int64)

    def _places(self, mask: Any) -> list[Any]:
        """Where a mask is true, along each axis. Only the count is fixed by the capture."""
        chosen = mask.reshape(-1).bool()
        count = int(chosen.sum(dtype=torch.int32))
        slots = torch.where(chosen, chosen.cumsum(0, dtype=torch.int32) - 1, count)
        slots = slots.clamp_max(count)  # with more of them, it is the count's check that fails
        flat = torch.zeros(count + 1, dtype=torch.int32)
        flat = flat.index_put([slots], torch.arange(len(chosen), dtype=torch.int32))[:count]
        places = []
        for size in (max(size, 1) for size in mask.shape[:0:-1]):
            places.append(flat % size)
            flat = flat // size
        return [along.long() for along in (flat, *reversed(places))]

    def _repeats(self, counts: Any, output_size: int | None = None) -> Any:
        """Each index as often as its count: a running sum of ones at the ends of the runs."""
        total = int(counts.sum()) if output_size is None else output_size
        places = counts.cumsum(0).clamp_max(total)
        ends = counts.new_zeros(total + 1).index_add(0, places, torch.ones_like(counts))
        return ends[:total].cumsum(0).to(counts.dtype)

    def _index(self, func: Any, x: Any, indices: Sequence[Any], *rest: Any, **options: Any) -> Any:
        masks = [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]
        if not masks or rest and _fills(x, indices, masks[0], rest[0]):
            return NotImplemented
        unmasked: list[Any] = []
        with self._recorder:
            for index in indices:
                is_mask = any(index is mask for mask in masks)
                unmasked += index.nonzero().unbind(1) if is_mask else [index]
            return func(x, unmasked, *rest, **options)


def _fills(x: Any, indices: Sequence[Any], mask: Any, values: Any) -> bool:
    """Whether one mask puts the same values everywhere, so that its count does not matter."""
    after = x.ndim - len(indices) + 1 - mask.ndim
    is_alone = sum(index is not None for index in indices) == 1
    return is_alone and values.shape[: max(values.ndim - after, 0)].numel() == 1
