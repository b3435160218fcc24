"""Which of a core's items and iterations are compiled for timing, and how many each stands for.

An item that is left out is like one in the sample, and comes after items like those before that
one. A long loop keeps its ends and a few iterations between.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from npusim.isa.spec import ceil_div

from .outline import Work
from .tasks import MOST_LAG
from .tracing import Choice, Selection

WHOLE_UP_TO = 96  # iterations of a core; a shorter kernel is timed whole
LEAST_CLIP, _MOST_CLIP = 10, 48  # iterations that are kept of a long loop
_STAGGERS = 4
_MANY_ITEMS = 40  # of a core, which then differs little from the others
_WATCHED = 24  # iterations, of the items that stand for others of their kind


def iterations(work: Sequence[Work]) -> int:
    return sum(item.iterations + sum(item.counts) for item in work)


def stand_ins(works: Sequence[Sequence[Work]]) -> list[int]:
    """For each core, the one whose sample is timed in its place.

    Where many differ, a few stand for those with about as much work. The longest, which ends the
    kernel, is among them, and so is a core with each kind of item.
    """
    firsts: dict[Hashable, int] = {}
    own = [firsts.setdefault(tuple(x[1:] for x in work), core) for core, work in enumerate(works)]
    most = _STAGGERS if len(works[0]) < _MANY_ITEMS else 2
    if len(firsts) <= most:
        return own
    order = sorted(range(len(works)), key=lambda core: (-iterations(works[core]), own[core]))
    size = ceil_div(len(order), most)
    classes = [order[at : at + size] for at in range(0, len(order), size)]
    chosen = {
        core: own[cores[len(cores) // 2 * (cores is not classes[0])]]
        for cores in classes
        for core in cores
    }
    seen = {item.kind for core in set(chosen.values()) for item in works[core]}
    for core in order:
        if not seen.issuperset(kinds := {item.kind for item in works[core]}):
            chosen[core], seen = own[core], seen | kinds
    return [chosen[core] for core in range(len(works))]


def clip_for(work: Sequence[Work]) -> int:
    """With few items, each loop is watched for longer."""
    return min(max(WHOLE_UP_TO // max(len(work), 1), LEAST_CLIP), _MOST_CLIP)


def sample_of(work: Sequence[Work], clip: int, stagger: int) -> Selection:
    """Cores whose loops differ in length drift apart, and then share the memory better.

    So must their samples: each kind of core has its own `stagger`.
    """
    clip += stagger % _STAGGERS
    shapes = [(item.kind, *(min(count, clip) for count in item.counts)) for item in work]
    lengths = [
        max(item.iterations - 1 + sum(shape[1:]), 1)
        for item, shape in zip(work, shapes, strict=True)
    ]
    before = [_pipeline(shapes, lengths, at) for at in range(len(work))]
    keys = list(zip(before, shapes, strict=True))
    kept = _kept(before, keys, [max(ceil_div(_WATCHED, length), 2) for length in lengths])
    stands_for: dict[int, list[int]] = {at: [at] for at in kept}
    examples, dealt = defaultdict(list), Counter[Hashable]()
    for at in kept[:-1]:  # the last one's time has the pipeline's draining
        examples[keys[at]].append(at)
    for at in (at for at in range(len(work)) if at not in stands_for):
        own = examples[keys[at]]
        stands_for[own[-1 - dealt[keys[at]] % len(own)]].append(at)
        dealt[keys[at]] += 1
    choices = []
    for at, others in stands_for.items():
        totals = map(sum, zip(*(work[other].counts for other in others), strict=True))
        choices.append(Choice(work[at].item, len(others), tuple(totals)))
    return Selection(choices, most_iterations=clip)


def _pipeline(shapes: Sequence[Hashable], lengths: Sequence[int], at: int) -> Hashable:
    """The items whose work is still under way when this one starts."""
    start, held = at, 0
    while start and held <= MOST_LAG:
        start -= 1
        held += lengths[start]
    return start == 0, *shapes[start:at]


def _kept(before: Sequence[Hashable], keys: Sequence[Hashable], wanted: Sequence[int]) -> list[int]:
    """It jumps only to where the pipeline holds the same, past items that were seen enough."""
    kept, seen, at = [], Counter[Hashable](), 0
    while at < len(keys):
        stop = at
        while stop < len(keys) - 1 and seen[keys[stop]] >= wanted[stop]:
            stop += 1
        at = next(to for to in range(stop, at - 1, -1) if before[to] == before[at])
        kept.append(at)
        seen[keys[at]] += 1
        at += 1
    return kept
