"""A large attention in like rounds: of heads if a few give enough work, else of batch items."""

from collections.abc import Mapping
from functools import cache

from npusim.isa.spec import ceil_div

from ..tensor import Tensor
from ..tiles.rounds import Rounds
from ..tiles.tracing import dealt

_SIDE = 128  # of the tiles of scores that work is counted in
_FILLING = 3  # what each round adds, in those tiles, as the pipes fill and drain
_MOST_LOSS = 1.02  # against sharing all the work evenly


def attention_rounds(tensors: Mapping[str, Tensor], causal: bool, teams: int) -> list[Rounds]:
    batch, heads, length, _ = tensors["q"].shape
    _, key_heads, keys, _ = tensors["k"].shape
    blocks, steps = ceil_div(length, _SIDE), ceil_div(keys, _SIDE)
    work = [min(blocks - block, steps) if causal else steps for block in range(blocks)]

    @cache
    def tiles(items: int, own_heads: int) -> int:
        """Of a round, on the busiest team."""
        shares = (dealt(items * blocks * own_heads, team, teams) for team in range(teams))
        return _FILLING + max(sum(work[at // own_heads % blocks] for at in own) for own in shares)

    most = _MOST_LOSS * (batch * heads * sum(work) / teams + _FILLING)
    group = heads // key_heads
    for size in range(group, heads, group):
        if heads % size == 0 and batch * heads // size * tiles(1, size) <= most:
            first = _part(tensors, range(1), range(size))
            loops = [(heads // size, _steps(tensors, first, 1)), (batch, _steps(tensors, first, 0))]
            return [Rounds(first, loops)]
    least = int(_FILLING / (_MOST_LOSS - 1) * teams / (heads * sum(work)))
    sizes = range(max(least, 1), min(4 * least + teams, batch // 2) + 1)
    # A rest is a second kernel to compile.
    for size in sorted(sizes, key=lambda size: size * (2 if batch % size else 1)):
        turns, rest = divmod(batch, size)
        if turns * tiles(size, heads) + (rest and tiles(rest, heads)) <= most:
            first = _part(tensors, range(size), range(heads))
            last = (
                [Rounds(_part(tensors, range(batch - rest, batch), range(heads)))] if rest else []
            )
            return [Rounds(first, [(turns, _steps(tensors, first, 0))]), *last]
    return [Rounds(tensors)]


def _batch_axis(name: str) -> int:
    """That of the heads follows it."""
    return 1 if name == "stats" else 0


def _part(tensors: Mapping[str, Tensor], items: range, heads: range) -> dict[str, Tensor]:
    """Keys may have fewer heads than q, and a mask may have one item or head for all."""
    whole, part = tensors["q"].shape, dict(tensors)
    for name, tensor in tensors.items():
        for axis, own in enumerate((items, heads) if name != "seed" else ()):
            size = tensor.shape[_batch_axis(name) + axis]
            kept = range(own.start * size // whole[axis], ceil_div(own.stop * size, whole[axis]))
            part[name] = part[name].sliced(_batch_axis(name) + axis, kept)
    return part


def _steps(tensors: Mapping[str, Tensor], first: Mapping[str, Tensor], axis: int) -> dict[str, int]:
    """In elements, from a part to the next along the items (0) or the heads (1)."""
    steps = {}
    for name, tensor in tensors.items():
        own = _batch_axis(name) + axis
        if name != "seed" and tensor.shape[own] > 1:
            steps[name] = first[name].shape[own] * tensor.steps[own]
    return steps
