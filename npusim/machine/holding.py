"""What a chip holds in its HBM as its schedule goes on, and which tensors that is at the peak."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

import numpy as np

from npusim.isa.code import Listing, held_sizes
from npusim.traces.schedule import KINDS, Held


@dataclass(frozen=True, eq=False)
class Change:
    nbytes: Sequence[int]  # by kind
    born: Sequence[str] = ()
    freed: Sequence[str] = ()


# The cycle; 0 to free or 1 to take, so that memory is given back first; and what causes it.
Event = tuple[float, int, Change, object]


class Holdings:
    """A tensor is taken as its first kernel starts, and freed once all its kernels have ended.

    `ends` has the cycle at which each kernel ends for the last time, by its place in the program.
    """

    def __init__(self, program: Listing, ends: Mapping[int, float]) -> None:
        self._program, self._sizes = program, held_sizes(program)
        given, outputs, users = program.given, set(program.output_names), defaultdict(list)
        for place in sorted(ends):
            for name in dict.fromkeys(program.kernels[place].tensors.values()):
                users[name].append(place)
        # By the kernel, and by whether it happens once and not for each micro-batch.
        self._born: dict[tuple[int, bool], list[str]] = defaultdict(list)
        self._freed: dict[tuple[int, bool], list[str]] = defaultdict(list)
        for name, places in users.items():
            if name not in given:
                once = name in outputs or not all(
                    program.kernels[p].section.repeats for p in places
                )
                self._born[places[0], once].append(name)
                if name not in outputs:
                    self._freed[max(places, key=ends.__getitem__), once].append(name)
        self._kinds = {name: KINDS.index(program.role(name).kind) for name in self._sizes}
        self._nothing = Change([0] * len(KINDS))
        self.given = self._change([name for name in program.tensors if name in given], ())

    def _change(self, born: Sequence[str], freed: Sequence[str]) -> Change:
        if not born and not freed:
            return self._nothing
        nbytes = [0] * len(KINDS)
        for name in born:
            nbytes[self._kinds[name]] += self._sizes[name]
        for name in freed:
            nbytes[self._kinds[name]] -= self._sizes[name]
        return Change(nbytes, born, freed)

    def taken(self, place: int, is_first: bool) -> Change:
        once = self._born.get((place, True), []) if is_first else []
        return self._change(self._born.get((place, False), []) + once, ())

    def released(self, place: int, is_last: bool) -> Change:
        once = self._freed.get((place, True), []) if is_last else []
        return self._change((), self._freed.get((place, False), []) + once)

    def joined(self, changes: Sequence[Change]) -> Change:
        born = chain.from_iterable(change.born for change in changes)
        freed = chain.from_iterable(change.freed for change in changes)
        return self._change(list(born), list(freed))

    def held_after(self, changes: Iterable[Change]) -> list[Held]:
        """The largest first."""
        copies: Counter[str] = Counter()
        for change, times in Counter(changes).items():
            for name in change.born:
                copies[name] += times
            for name in change.freed:
                copies[name] -= times
        found = []
        for name, count in copies.items():
            if nbytes := count * self._sizes[name]:
                role = self._program.role(name)
                found.append(Held(role.name, role.kind, nbytes, role.layer))
        return sorted(found, key=lambda held: -held.bytes)


class Curve:
    """The bytes of each kind that are held after each event."""

    def __init__(self, events: Iterable[Event]) -> None:
        ordered = sorted(events, key=itemgetter(0, 1))
        self.changes = [change for _, _, change, _ in ordered]
        levels = np.cumsum([change.nbytes for change in self.changes], axis=0)
        pairs = zip(ordered, levels.tolist(), strict=True)
        self.levels: dict[object, list[int]] = {cause: n for (*_, cause), n in pairs if cause}
        self.to_peak = 1 + int(levels.sum(axis=1).argmax())  # the number of changes
