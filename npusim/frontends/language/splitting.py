"""Which splits a language model allows, and which blocks each chunk of its pipeline gets."""

from collections.abc import Sequence
from math import gcd

from npusim.base.errors import ArgumentError, shown, whole
from npusim.isa.spec import ceil_div, round_up
from npusim.ops.graph.recipe import Recipe

from .config import Shape

_ROWS = 16  # of a fractal: a rank's part of the vocabulary is whole ones


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def tensor_splits(shape: Shape) -> list[int]:
    return divisors(gcd(shape.kv_heads, *shape.widths))


def own_vocabulary(shape: Shape, tp: int) -> int:
    return round_up(ceil_div(shape.vocabulary, tp), _ROWS) if tp > 1 else shape.vocabulary


def require_splits(shape: Shape, recipe: Recipe, tokens: int) -> None:
    count = shape.experts.count if shape.experts else 1
    if count % recipe.ep:
        has = f"{count} experts" if shape.experts else "no experts"
        allowed = ", ".join(map(str, divisors(count)))
        raise ArgumentError(f"ep is {recipe.ep}, but the model has {has}; allowed: {allowed}")
    if recipe.tp not in tensor_splits(shape):
        widths = " and ".join(f"{width:,}" for width in shape.widths)
        raise ArgumentError(
            f"tp is {recipe.tp}, but must divide the {shape.heads} heads, the {shape.kv_heads} KV "
            f"heads and the {widths} of intermediate_size; allowed: "
            f"{', '.join(map(str, tensor_splits(shape)))}"
        )
    if recipe.sequence_parallel and tokens % recipe.tp:
        raise ArgumentError(
            f"sequence_parallel splits batch x seq, which is {tokens:,}, but tp is {recipe.tp}; "
            f"make that a multiple of {recipe.tp}, such as {round_up(tokens, recipe.tp):,}"
        )


def _dealt(count: int, parts: int) -> list[int]:
    """Evenly. The last stage has the loss too, so the first ones get what is left over."""
    return [count // parts + (part < count % parts) for part in range(parts)]


def blocks_of_chunks(blocks: int, recipe: Recipe) -> list[int]:
    pp, virtual = recipe.pp, recipe.virtual_stages
    if recipe.chunks > blocks:
        what = f"pp is {pp}" if virtual == 1 else f"pp x virtual_stages is {pp} x {virtual}"
        raise ArgumentError(f"{what}, but the model has {blocks} blocks; allowed: 1 to {blocks}")
    if (layers := recipe.layers) is None:
        return _dealt(blocks, recipe.chunks)
    if len(layers) != pp:
        raise ArgumentError(
            f"layers is {shown(list(layers))}, but must have one entry for each stage, and pp is "
            f"{pp}; give pp={len(layers)}, or layers such as {shown(_dealt(blocks, pp))}"
        )
    if sum(layers) != blocks or min(layers) < virtual:
        raise ArgumentError(
            f"layers is {shown(list(layers))}, but must have {pp} entries (pp) of at least "
            f"{virtual} that add up to the {blocks} blocks, such as {shown(_dealt(blocks, pp))}"
        )
    return [_dealt(layers[chunk % pp], virtual)[chunk // pp] for chunk in range(recipe.chunks)]


def recomputed(recompute: object, chunks: Sequence[int], pp: int) -> list[bool]:
    """For each block, whose chunk is given: the first so many of each stage, or all."""
    if isinstance(recompute, bool):
        return [recompute] * len(chunks)
    stages = [chunk % pp for chunk in chunks]
    try:
        count = whole("recompute", recompute, 0, max(map(stages.count, range(pp))))
    except ArgumentError as error:
        raise ArgumentError(f"{error}, the blocks on a stage; or True, for all") from None
    return [stages[:block].count(stage) < count for block, stage in enumerate(stages)]
