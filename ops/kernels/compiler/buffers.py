"""Where a schedule's values are in UB. A temporary's buffer is used again once it is dead."""

from collections import defaultdict
from typing import NamedTuple

from npusim.isa.dtypes import SIZES

from ..strides import Sizes
from .forms import Form, Geometry
from .schedule import Routine, Schedule, Value

_NOT_IN_PLACE = ("cast", "copy", "transpose", "spread", "pack", "reduce")


class Places(NamedTuple):
    """The offset of each value within its queue's buffer, or within the rest of UB."""

    offsets: dict[Value, int]
    loaded: int  # bytes of a buffer of the queue in
    stored: int
    other: int


class Buffers:
    def __init__(self, schedule: Schedule) -> None:
        self.routines = schedule.routines
        self.slots: list[Form] = []
        self.slot_of: dict[Value, int] = {}
        self._temporaries: dict[object, list[int]] = defaultdict(list)
        self._totals = {
            a.dst for routine in self.routines for a in routine.actions if a.op == "accumulate"
        }
        for routine in self.routines:
            self._assign(routine)
        self._queued = [
            [[value.form for _, value in getattr(routine, side)] for routine in self.routines]
            for side in ("loads", "stores")
        ]
        self._forms = set(self.slots).union(*self._queued[0], *self._queued[1])

    def _assign(self, routine: Routine) -> None:
        last = {arg: place for place, action in enumerate(routine.actions) for arg in action.args}
        busy: set[int] = set()
        for place, action in enumerate(routine.actions):
            dying = [a for a in action.args if a.home == "temporary" and last[a] == place]
            # A reduction folds its source in place; an element-wise op writes over an operand.
            heir = action.scratch[0] if action.op == "reduce" else action.dst
            if heir.home == "temporary" and (
                heir is not action.dst or action.op not in _NOT_IN_PLACE
            ):
                for arg in dying:
                    if arg.form == heir.form and heir not in self.slot_of:
                        self.slot_of[heir] = self.slot_of[arg]
                if action.op == "reduce" and action.args[0] in self._totals:
                    self.slot_of[heir] = self.slot_of[action.args[0]]
            for value in (action.dst, *action.scratch):
                if value.home in ("temporary", "kept") and value not in self.slot_of:
                    self.slot_of[value] = self._slot(value, busy)
                    busy.add(self.slot_of[value])
            ended = {self.slot_of[value] for value in (*dying, *action.scratch)}
            busy -= ended - {self.slot_of.get(action.dst)}

    def _slot(self, value: Value, busy: set[int]) -> int:
        form = value.form
        same = self._temporaries[form.kind, frozenset(form.outer), form.inner, form.gap]
        if value.home == "temporary":
            for slot in same:
                if slot not in busy:
                    self.slots[slot] = max(self.slots[slot], form, key=lambda f: SIZES[f.dtype])
                    return slot
            same.append(len(self.slots))
        self.slots.append(form)
        return len(self.slots) - 1

    def footprint(self, geometry: Geometry, shape: Sizes) -> tuple[int, int]:
        """The bytes of one buffer of each queue together, and of all the rest."""
        nbytes = {form: geometry.nbytes(form, shape) for form in self._forms}.__getitem__
        queued = sum(max(sum(map(nbytes, forms)) for forms in side) for side in self._queued)
        return queued, sum(map(nbytes, self.slots))

    def places(self, geometry: Geometry, shape: Sizes) -> Places:
        starts = [0]
        for form in self.slots:
            starts.append(starts[-1] + geometry.nbytes(form, shape))
        offsets = {value: starts[slot] for value, slot in self.slot_of.items()}
        queued = [0, 0]
        for routine in self.routines:
            for side, moves in enumerate((routine.loads, routine.stores)):
                used = 0
                for _, value in moves:
                    offsets[value] = used
                    used += geometry.nbytes(value.form, shape)
                queued[side] = max(queued[side], used)
        return Places(offsets, queued[0], queued[1], starts[-1])
