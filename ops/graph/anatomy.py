"""What a front end says of its network's tensors and layers, for the passes of a recipe."""

from collections.abc import Mapping
from typing import NamedTuple

RANK = "rank.tp"  # an input that the host gives: the chip's place in its tensor-parallel group
SCALES = ".scales"  # after a quantised weight's name: its scales, which the host gives too
EVERY_STAGE = -1  # the chunk of a node that each stage computes for itself


class Part(NamedTuple):
    """Of a parameter as the user has it. A rank holds `each` of its `size`, padded at the end."""

    name: str
    size: int
    each: int


class Sharding(NamedTuple):
    """A parameter as a rank holds it: its parts of some whole ones, joined along `axis`.

    With no parts, every rank of a tensor-parallel group holds the same.
    """

    parts: tuple[Part, ...] = ()
    axis: int = 0
    is_partial: bool = False  # whether each of those ranks finds only a term of its gradient
    halves: int = 1  # equal pieces of a part along the axis, such as gate and up; each is cut


class Quantised(NamedTuple):
    """A rank's weight as the floats that the host quantises."""

    quant: str
    shape: tuple[int, ...]
    dtype: str


class Anatomy(NamedTuple):
    data: tuple[str, ...] = ()  # the inputs of which each micro-batch has its own
    samples: int | None = None  # in one micro-batch
    tokens: int | None = None
    gradients: Mapping[str, str] = {}  # by input: as the backward pass leaves each
    carried: Mapping[
        str, str
    ] = {}  # by input: what a micro-batch makes of it, as of a running mean
    shardings: Mapping[str, Sharding] = {}  # by parameter
    chunks: Mapping[str, int] = {}  # of a pipeline, by module
    wide_gradients: bool = False  # whether they are kept in float32, whatever the weights' type
    experts: tuple[str, ...] = ()  # the modules whose parameters `ep` splits along their first axis
    quantised: Mapping[str, Quantised] = {}  # by parameter
    caches: tuple[str, ...] = ()  # state of [batch, heads, tokens, size], which each call extends
    context: int = 0  # the tokens that those have already

    def is_expert(self, name: str) -> bool:
        """For such a module or parameter, its gradient or its optimiser's state."""
        name = name.removeprefix("optimizer.").removeprefix("grad.")
        while self.experts and name and name not in self.experts:
            name = name.rpartition(".")[0]
        return bool(self.experts and name)

    def chunk_of(self, layer: str) -> int:
        while self.chunks and layer not in self.chunks:
            if not layer:
                return EVERY_STAGE
            layer = layer.rpartition(".")[0]
        return self.chunks.get(layer, 0)

    def renamed(self, new: Mapping[str, str]) -> "Anatomy":
        """Without the gradients and carried values that `new` lacks."""
        gradients, carried = (
            {name: new[tensor] for name, tensor in own.items() if tensor in new}
            for own in (self.gradients, self.carried)
        )
        return self._replace(gradients=gradients, carried=carried)

    @property
    def tensors(self) -> list[str]:
        return [*self.gradients.values(), *self.carried.values()]


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter
