"""Network: ops on named tensors, in the order in which they run."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from npusim.base.errors import ArgumentError, in_layer, shown
from npusim.base.files import PathLike
from npusim.isa.dtypes import Array
from npusim.isa.spec import TensorSpec

from ..kernels.strides import Sizes
from ..operators.collectives import Collective
from ..operators.op import Op, input_specs, output_names
from ..operators.skipped import Skipped
from .anatomy import Anatomy
from .choices import Choices
from .draft import Draft, Node, infer
from .host import RANDOM_STEP, draws
from .parallel.job import Job, job_of
from .recipe import MODEL_KEYS, Recipe, read_recipe
from .replacing import Replacements, replace_ops
from .saving import save
from .subgraph import size_of


class Layer(NamedTuple):
    name: str
    op: Op
    specs: tuple[TensorSpec, ...]


@dataclass(frozen=True, init=False, repr=False)
class Network:
    """From `load_network` or `pytorch.capture`; or from `layers`, which are then timed each alone.

    `layers` are (name, op, specs) or (op, specs). With `fractal`, images and weights stay in the
    cube's layouts between ops. `skipped` counts the ops of the model that are not simulated.
    """

    nodes: tuple[Node, ...]
    name: str
    fractal: bool
    fuse: bool
    skipped: Mapping[str, int] = field(compare=False)
    _specs: Mapping[str, TensorSpec] = field(hash=False)
    # Without edges, each op has inputs of its own and starts with the same L2.
    _edges: bool
    _inputs: tuple[str, ...] = field(compare=False)
    _outputs: Mapping[str, str] = field(hash=False)  # the tensor that each one is
    _state: Mapping[str, str] = field(hash=False)  # for each of the optimiser's tensors, its next
    _constants: Mapping[str, Array] = field(compare=False)
    _defaults: Mapping[str, Array] = field(compare=False)  # as Draft has these three
    _counters: Mapping[str, float] = field(hash=False)
    _fused_optimizer: bool
    _orders: Mapping[str, Sizes] = field(hash=False)  # of the axes in memory, if not their own
    _about: str = field(compare=False)  # what it is of its model, in words
    _advice: str = field(compare=False)  # how to get the skipped ops simulated
    _anatomy: Anatomy = field(hash=False)
    _recipe: Recipe
    _settings: Mapping[str, Any] = field(compare=False)  # such as its batch and its type
    # Loads the network again, with a `recipe`, and with other values for any of its settings.
    _reload: Callable[..., "Network"] | None = field(default=None, compare=False)

    def __init__(
        self,
        layers: Iterable[Sequence[Any]],
        name: str = "network",
        *,
        fractal: bool = False,
        skipped: Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(layers, str) or not isinstance(layers, Iterable):
            raise ArgumentError(
                f"layers is {shown(layers)}, but must be a list of (name, op, specs)"
            )
        draft = Draft(edges=False)
        for index, layer in enumerate(layers):
            draft.add_alone(*_layer(index, layer))
        draft.skipped.update(skipped or {})
        self._take(draft, name, fractal, False)

    def _take(self, draft: Draft, name: str, fractal: bool, fuse: bool) -> None:
        vars(self).update(
            nodes=tuple(draft.nodes),
            name=str(name),
            fractal=bool(fractal),
            fuse=bool(fuse),
            skipped=dict(draft.skipped + Counter(node.op.label for node in _lacking(draft.nodes))),
            _specs=draft.specs,
            _edges=draft.edges,
            _inputs=tuple(draft.inputs),
            _outputs=draft.outputs,
            _state=draft.state,
            _constants=draft.constants,
            _defaults=draft.defaults,
            _counters=draft.counters,
            _fused_optimizer=draft.fused_optimizer,
            _orders=draft.orders,
            _about=draft.about,
            _advice="",
            _anatomy=draft.anatomy,
            _recipe=draft.recipe,
            _settings={},
        )

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """What `run` takes values for."""
        given = self._job.wholes.inputs
        return {name: spec for name, spec in given.items() if name not in self._defaults}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        """What `result.outputs` are, in order."""
        if self._edges:
            return dict(self._job.wholes.outputs)
        found: dict[str, TensorSpec] = {}
        for index, (layer, op, specs) in enumerate(self.layers):
            with in_layer(layer):
                results = infer(op, specs)
            names = output_names(op, len(results))
            found |= {f"{index}.{n}": s for n, s in zip(names, results, strict=True) if s}
        return found

    @property
    def state(self) -> dict[str, TensorSpec]:
        """What goes on from step to step beside the outputs. `run` may be given values for it."""
        random = {RANDOM_STEP: TensorSpec((), "int64")} if self._draws else {}
        return self._job.wholes.state | random

    @cached_property
    def _job(self) -> Job:
        return job_of(draft_of(self))

    @cached_property
    def _draws(self) -> bool:
        return self._edges and any(draws(n.op) for own in self._job.stages for n in own.nodes)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Each op with the specs of its inputs."""
        specs: Mapping[Any, Any] = self._specs
        return tuple(
            Layer(node.layer, node.op, tuple(specs.get(given, given) for given in node.inputs))
            for node in self.nodes
        )

    def replace(self, replacements: Replacements) -> "Network":
        """A copy in which other ops stand in, such as `{ops.Softmax: MySoftmax()}`.

        A key is a class or a kernel's name. A value may also be a function, which is given each
        such op and gives what stands in for it, or None to keep it.
        """
        draft = draft_of(self)
        replace_ops(draft, replacements)
        network = network_of(draft, self.name, self.fractal, self.fuse)
        reload = self._reload and partial(_reloaded, self._reload, replacements)
        vars(network).update(_advice=self._advice, _reload=reload, _settings=self._settings)
        return network

    def __getstate__(self) -> dict[str, Any]:
        """A sweep's worker never reloads, and could not be sent a user's lambda."""
        replaced = isinstance(self._reload, partial) and self._reload.func is _reloaded
        kept = {name: own for name, own in vars(self).items() if name != "_job"}
        return kept | ({"_reload": None} if replaced else {})

    def save(self, path: PathLike) -> None:
        """As JSON, which `load_network` reads."""
        save(draft_of(self), self.name, self.fractal, self.fuse, path)

    def __repr__(self) -> str:
        return f"<Network {self.name}: {size_of(self.nodes)} ops>"


def _reloaded(
    reload: Callable[..., Network], replacements: Replacements, **changes: Any
) -> Network:
    return reload(**changes).replace(replacements)


def _lacking(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(node.op, Skipped)]


def _is_one_ranks(network: Network) -> bool:
    """Whether it was captured with its own collectives, under a process group."""
    has_own = any(isinstance(node.op, Collective) for node in network.nodes)
    return has_own and not network._anatomy.chunks


def require_computable(network: Network) -> None:
    if lacking := _lacking(network.nodes):
        raise ArgumentError(
            f"the network has no numbers, as {shown(lacking[0].op.label)} is not simulated; run "
            "it without values"
        )
    if _is_one_ranks(network):
        raise ArgumentError(
            "the network has no numbers, as it is one rank's, and the other ranks' values are "
            "unknown; run it without values"
        )
    constants = network._constants.items()
    if any(not array.size and network._specs[name].nbytes for name, array in constants):
        raise ArgumentError(
            "the network has no numbers, as its model had no values for its constants; capture "
            "it from the CPU, not the meta device"
        )


def network_of(draft: Draft, name: str, fractal: bool = False, fuse: bool = False) -> Network:
    network = Network.__new__(Network)
    network._take(draft, name, fractal, fuse)
    if draft.recipe != Recipe():
        vars(network)["_job"] = job_of(draft_of(network))  # so that a refusal comes now
    return network


def with_options(network: Network, fractal: bool, fuse: bool) -> Network:
    if fuse and not network._edges:
        raise ArgumentError("fuse needs a step: step=True, or --step")
    made = Network.__new__(Network)
    vars(made).update(vars(network), fractal=fractal, fuse=fuse)
    return made


def changed(network: Network, changes: Mapping[str, Any]) -> Network:
    """With other values for keys of its recipe, or of its settings."""
    if not changes:
        return network
    own = {key: value for key, value in changes.items() if key in Recipe._fields}
    recipe = read_recipe(network._recipe._asdict() | own)
    settings = {key: value for key, value in changes.items() if key not in own}
    laid_out = [key for key in MODEL_KEYS if getattr(recipe, key) != getattr(network._recipe, key)]
    for key in settings.keys() - {"batch", "dtype", *network._settings}:
        raise ArgumentError(
            f"{key} is for a language model, as its config.json gives it; it cannot change any "
            "other network, nor one that was saved or captured"
        )
    if network._reload and (settings or laid_out):
        return with_options(
            network._reload(recipe=recipe, **settings), network.fractal, network.fuse
        )
    if settings or laid_out and network._anatomy.chunks:
        raise ArgumentError(
            f"the {' and '.join([*settings, *laid_out])} of a captured or saved network cannot "
            "change; capture or load one for each"
        )
    if recipe.dp != network._recipe.dp and _is_one_ranks(network):
        raise ArgumentError(
            f"dp is {recipe.dp}, but the network's collectives are those of its process group; "
            "capture one for each"
        )
    draft = draft_of(network)
    draft.recipe = recipe
    made = network_of(draft, network.name, network.fractal, network.fuse)
    vars(made).update(
        {name: getattr(network, name) for name in ("_advice", "_reload", "_settings")}
    )
    return made


def draft_of(network: Network) -> Draft:
    """A copy that passes may change."""
    draft = Draft(network._edges)
    draft.nodes, draft.specs = list(network.nodes), dict(network._specs)
    draft.inputs, draft.outputs = list(network._inputs), dict(network._outputs)
    draft.state, draft.constants = dict(network._state), dict(network._constants)
    draft.defaults, draft.counters = dict(network._defaults), dict(network._counters)
    draft.anatomy, draft.recipe = network._anatomy, network._recipe
    draft.fused_optimizer = network._fused_optimizer
    draft.orders, draft.about = dict(network._orders), network._about
    draft.skipped = Counter(network.skipped) - Counter(n.op.label for n in _lacking(draft.nodes))
    return draft


def _layer(index: int, entry: object) -> Layer:
    parts = list(entry) if isinstance(entry, tuple | list) else []
    if parts and isinstance(parts[0], Op):
        parts.insert(0, f"layer{index}")
    if len(parts) != 3 or not isinstance(parts[2], tuple | list):
        raise ArgumentError(
            f"layer {index} is {shown(entry)}, but must be (name, op, specs) or (op, specs)"
        )
    with in_layer(parts[0]):
        return Layer(str(parts[0]), parts[1], input_specs(parts[1], parts[2]))


def choices_for(network: Network, route: object, tiling: object) -> Choices:
    draft = draft_of(network)
    if draft.edges and (route is not None or tiling is not None):
        draft.expand()
    return Choices(draft.nodes, route, tiling)
