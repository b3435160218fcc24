"""A step's tensors as the user has them, and where their pieces lie on the ranks."""

from collections.abc import Callable, Iterable, Mapping
from math import prod

import numpy as np

from npusim.isa.dtypes import Array
from npusim.isa.spec import TensorSpec

from ...operators.collectives import shard_shape
from ..anatomy import RANK, Part, Sharding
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
        given = (name for name in draft.inputs if name != RANK and not name.endswith(WHOLE_STEP))
        self.inputs = self._specs({name: draft.specs[name] for name in given}, draft.anatomy.data)
        outputs = {name: draft.specs[tensor] for name, tensor in draft.outputs.items()}
        self.outputs = self._specs(outputs, self.per_sample)
        self.state = self._specs({name: draft.specs[name] for name in draft.state}, ())

    def _sharding(self, name: str) -> Sharding | None:
        """That of a parameter also holds for its gradient and for the optimiser's state."""
        shardings = self._anatomy.shardings
        state_of = name.removeprefix("optimizer.").rpartition(".")[0]
        for parameter in (name, name.removeprefix("grad."), state_of) if shardings else ():
            if parameter in shardings and (own := shardings[parameter]).parts:
                parts = (x._replace(name=name.replace(parameter, x.name)) for x in own.parts)
                return own._replace(parts=tuple(parts))
        return None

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
            sharding = self._sharding(name)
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
        data, _, number = name.rpartition("@") if name not in values else (name, "", "0")
        if data in self._anatomy.data and recipe.batches > 1:
            rows = np.split(values[data], recipe.dp)[replica]
            return np.split(rows, recipe.accumulate)[int(number)] if number.isdecimal() else rows
        sharding = self._sharding(name)
        own = _cut(sharding, values, member) if sharding else values[name]
        if name not in self._shards:
            return own
        return _part(own.reshape(-1), 0, replica, *shard_shape(own.shape, recipe.dp))

    def joined(self, name: str, fetch: Fetch) -> dict[str, Array]:
        """What a rank's output or state is part of. Where replicas differ, it is the first's."""
        recipe, sharding = self._recipe, self._sharding(name)
        if name in self.per_sample and recipe.batches > 1:
            names = [of_micro_batch(name, n) for n in range(recipe.accumulate)]
            names = names if recipe.accumulate > 1 else [name]
            parts = (fetch(own, replica, 0) for replica in range(recipe.dp) for own in names)
            return {name: np.concatenate(list(map(np.atleast_1d, parts)))}

        def unsharded(member: int) -> Array:
            if name not in self._shards:
                return fetch(name, 0, member)
            shape = self._shards[name].shape
            flat = np.concatenate([fetch(name, replica, member) for replica in range(recipe.dp)])
            return flat[: prod(shape)].reshape(shape)

        if not sharding:
            return {name: unsharded(0)}
        axis, ends = sharding.axis, np.cumsum([part.each for part in sharding.parts])[:-1]
        members = (np.split(unsharded(member), ends, axis) for member in range(recipe.tp))
        return {
            part.name: np.concatenate(pieces, axis).take(range(part.size), axis)
            for part, *pieces in zip(sharding.parts, *members, strict=True)
        }


def _cut(sharding: Sharding, values: Mapping[str, Array], member: int) -> Array:
    parts = [_part(values[x.name], sharding.axis, member, x.each) for x in sharding.parts]
    return np.concatenate(parts, sharding.axis)


def _part(whole: Array, axis: int, number: int, size: int) -> Array:
    """Padded with zeros."""
    rows = np.moveaxis(whole, axis, 0)[number * size : (number + 1) * size]
    padded = np.zeros((size, *rows.shape[1:]), whole.dtype)
    padded[: len(rows)] = rows
    return np.moveaxis(padded, 0, axis)
