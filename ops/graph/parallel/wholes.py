"""A step's tensors as the user has them, and where their pieces lie on the ranks."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.spec import TensorSpec

from ...operators.collectives import shard_shape
from ...operators.quantised_linear import stored_weights
from ..anatomy import RANK, SCALES, Part, Sharding
from ..draft import Draft
from .stages import of_micro_batch
from .sums import WHOLE_STEP

# A rank's output or state by its name, from the rank's places in its dp and its tp group.
Fetch = Callable[[str, int, int], Array]


class Wholes:
    """`shards` has the whole of each ZeRO shard. Outputs in `per_sample` have a part for each."""

    def __init__(
        self, draft: Draft, shards: Mapping[str, TensorSpec], per_sample: Iterable[str]
    ) -> None:
        self._recipe, self._anatomy, self._shards = draft.recipe, draft.anatomy, shards
        self.per_sample = frozenset(per_sample)
        self._caches = {name: draft.specs[name] for name in draft.anatomy.caches}
        hidden = {RANK, *(name + SCALES for name in draft.anatomy.quantised)}
        given = (x for x in draft.inputs if x not in hidden and not x.endswith(WHOLE_STEP))
        floats = {x: TensorSpec(own.shape, own.dtype) for x, own in draft.anatomy.quantised.items()}
        self.inputs = self._specs(
            {x: floats.get(x, draft.specs[x]) for x in given}, draft.anatomy.data
        )
        outputs = {name: draft.specs[tensor] for name, tensor in draft.outputs.items()}
        self.outputs = self._specs(outputs, self.per_sample)
        self.state = self._specs({name: draft.specs[name] for name in draft.state}, ())
        self.state |= {name: self._given_cache(spec) for name, spec in self._caches.items()}
        if draft.anatomy.context:  # so it cannot be left out
            self.inputs |= {name: self.state[name] for name in self._caches}

    def _given_cache(self, own: TensorSpec) -> TensorSpec:
        (batch, heads, _, size), recipe = own.shape, self._recipe
        shape = batch * recipe.dp, heads * recipe.tp, self._anatomy.context, size
        return TensorSpec(shape, own.dtype)

    def _sharding(self, name: str) -> Sharding | None:
        """That of a parameter also holds for its gradient and for the optimiser's state."""
        shardings = self._anatomy.shardings
        state_of = name.removeprefix("optimizer.").rpartition(".")[0]
        for parameter in (name, name.removeprefix("grad."), state_of) if shardings else ():
            if parameter in shardings and (own := shardings[parameter]).parts:
                parts = (x._replace(name=name.replace(parameter, x.name)) for x in own.parts)
                return own._replace(parts=tuple(parts))
        return None

    def _spread(self, name: str) -> int:
        """The replicas that each hold other experts of it."""
        return self._recipe.ep if self._anatomy.is_expert(name) else 1

    def names(self, name: str) -> list[str]:
        """The user's, for a rank's tensor."""
        sharding = self._sharding(name)
        return [part.name for part in sharding.parts] if sharding else [name]

    def _specs(self, own: Mapping[str, TensorSpec], joined: Iterable[str]) -> dict[str, TensorSpec]:
        found = {}
        for name, spec in own.items():
            shape = list(self._shards[name].shape if name in self._shards else spec.shape)
            if name in joined and self._recipe.batches > 1:
                shape[:1] = [prod(shape[:1]) * self._recipe.batches]
            if sharding := self._sharding(name):
                shape[0] *= self._spread(name)
            for part in sharding.parts if sharding else [Part(name, 0, 0)]:
                if sharding:
                    shape[sharding.axis] = part.size
                is_same = tuple(shape) == spec.shape
                found[part.name] = spec if is_same else TensorSpec(tuple(shape), spec.dtype)
        return found

    def piece(self, name: str, values: Mapping[str, Array], rank: int) -> Array:
        """An input of a rank's program."""
        recipe = self._recipe
        replica, member = divmod(rank % recipe.pipeline.width, recipe.tp)
        if name == RANK:
            return np.array(member, np.int32)
        if name in self._caches:
            own = np.split(np.split(values[name], recipe.dp)[replica], recipe.tp, 1)[member]
            return _part(own, 2, 0, self._caches[name].shape[2])
        if quantised := self._anatomy.quantised.get(weight := name.removesuffix(SCALES)):
            floats = self._parameter(weight, values, replica, member)
            return stored_weights(quantised.quant, floats)[name != weight]
        data, _, number = name.rpartition("@") if name not in values else (name, "", "0")
        if data in self._anatomy.data and recipe.batches > 1:
            rows = np.split(values[data], recipe.dp)[replica]
            return np.split(rows, recipe.accumulate)[int(number)] if number.isdecimal() else rows
        return self._parameter(name, values, replica, member)

    def _parameter(
        self, name: str, values: Mapping[str, Array], replica: int, member: int
    ) -> Array:
        sharding, spread = self._sharding(name), self._spread(name)
        own = _cut(sharding, values, member) if sharding else values[name]
        own = np.split(own, spread)[replica % spread] if sharding else own
        if name not in self._shards:
            return own
        size = shard_shape(own.shape, self._recipe.dp // spread)
        return _part(own.reshape(-1), 0, replica // spread, *size)

    def joined(self, name: str, fetch: Fetch) -> dict[str, Array]:
        """What a rank's output or state is part of. Where replicas differ, it is the first's."""
        recipe, sharding, spread = self._recipe, self._sharding(name), self._spread(name)
        if name in self._caches:
            rows = ([fetch(name, n, m) for m in range(recipe.tp)] for n in range(recipe.dp))
            return {name: np.concatenate([np.concatenate(heads, 1) for heads in rows])}
        if name in self.per_sample and recipe.batches > 1:
            names = [of_micro_batch(name, n) for n in range(recipe.accumulate)]
            names = names if recipe.accumulate > 1 else [name]
            parts = (fetch(own, replica, 0) for replica in range(recipe.dp) for own in names)
            return {name: np.concatenate(list(map(np.atleast_1d, parts)))}

        def unsharded(first: int, member: int) -> Array:
            if name not in self._shards:
                return fetch(name, first, member)
            shape, holders = self._shards[name].shape, range(first, recipe.dp, spread)
            flat = np.concatenate([fetch(name, replica, member) for replica in holders])
            return flat[: prod(shape)].reshape(shape)

        if not sharding:
            return {name: unsharded(0, 0)}
        members = [
            np.concatenate([unsharded(first, member) for first in range(spread)])
            for member in range(recipe.tp)
        ]
        return _uncut(sharding, members)


def _cut(sharding: Sharding, values: Mapping[str, Array], member: int) -> Array:
    axis, halves = sharding.axis, sharding.halves
    pieces = [
        _part(half, axis, member, part.each // halves)
        for part in sharding.parts
        for half in np.split(values[part.name], halves, axis)
    ]
    return np.concatenate(pieces, axis)


def _uncut(sharding: Sharding, members: Iterable[Array]) -> dict[str, Array]:
    axis, ends = sharding.axis, np.cumsum([part.each for part in sharding.parts])[:-1]
    found = {}
    for part, *pieces in zip(
        sharding.parts, *(np.split(x, ends, axis) for x in members), strict=True
    ):
        halves = zip(*(np.split(piece, sharding.halves, axis) for piece in pieces), strict=True)
        whole = np.concatenate([piece for half in halves for piece in half], axis)
        found[part.name] = whole.take(range(part.size), axis)
    return found


def _part(whole: Array, axis: int, number: int, size: int) -> Array:
    """Padded with zeros."""
    rows = np.moveaxis(whole, axis, 0)[number * size : (number + 1) * size]
    padded = np.zeros((size, *rows.shape[1:]), whole.dtype)
    padded[: len(rows)] = rows
    return np.moveaxis(padded, 0, axis)
