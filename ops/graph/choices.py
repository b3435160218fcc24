"""The `route` and `tiling` arguments: what they ask of each op, and whether a kernel took it."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, Protocol

from npusim.base.errors import ArgumentError, in_layer, shown, unknown

from ..kernels.cube.tiling import TilingRequest, is_tuned, read_tiling
from ..kernels.lowering import Lowering, Offer
from ..operators.conv.routes import ROUTES
from ..operators.op import Op
from ..operators.tile_op import TileOp
from .draft import Node

FASTEST = "fastest"
GRADIENTS = ("dx", "dw")
Routes = Mapping[str, str]  # by gradient, or under "" for both
_CUBE_KEYS = (*TilingRequest._fields, *GRADIENTS)


class Launched(Protocol):
    """A kernel, or its result."""

    @property
    def layer(self) -> str: ...
    @property
    def unit(self) -> str: ...
    @property
    def route(self) -> str | None: ...


class Choice(NamedTuple):
    """For one op."""

    routes: Routes = {}
    tiling: Any = None
    insists: bool = True  # whether a route that does not apply is an error

    def apply(self, lowering: Lowering, op: Op) -> None:
        """A route that is "fastest" stays the default, until `each_route` names one."""
        lowering.routes = {key: name for key, name in self.routes.items() if name != FASTEST}
        lowering.insists, lowering.tuned = self.insists, is_tuned(self.tiling)
        lowering.request_for, lowering.sizes = {"": TilingRequest()}, {}
        if self.tiling is not None and not lowering.tuned:
            if isinstance(op, TileOp):
                lowering.sizes = op.read_tiling(self.tiling)
            else:
                lowering.request_for = read_tiling(self.tiling, GRADIENTS if op._routed else ())
        lowering.request = lowering.request_for[""]

    @property
    def searches(self) -> bool:
        return FASTEST in self.routes.values()

    def each_route(self, offers: Mapping[str, Offer]) -> list["Choice"]:
        """With each route that applies in place of "fastest"."""
        both = self.routes.get("")
        free = [key for key in offers if self.routes.get(key, both) == FASTEST]
        return [
            self._replace(routes={**self.routes, **dict(zip(free, names, strict=True))})
            for names in product(*(offers[key].routes for key in free))
        ]


def read_route(route: object) -> Routes:
    if route is None:
        return {}
    given: Mapping[Any, Any] = route if isinstance(route, Mapping) else {"": route}
    names = [*(own.name for own in ROUTES), FASTEST]
    for key, name in given.items():
        if key not in GRADIENTS and given is route:
            raise unknown("route key", key, GRADIENTS)
        if name is not None and (not isinstance(name, str) or name not in names):
            raise unknown("route", name, names)
    return {key: name for key, name in given.items() if name}


def choice_for(op: Op, route: object, tiling: object) -> Choice:
    """For an op that runs by itself."""
    if route is not None and not op._routed:
        raise ArgumentError(f"route is {shown(route)}, but {type(op).__name__} has no routes")
    return Choice(read_route(route), tiling)


class Choices:
    """For a network: each argument is one value, or a dict by layer or module."""

    def __init__(self, nodes: Sequence[Node], route: object = None, tiling: object = None) -> None:
        self._nodes = nodes
        tile_ops = (node.op for node in nodes if isinstance(node.op, TileOp))
        self._tiling_keys = dict.fromkeys(
            (*_CUBE_KEYS, *(k for op in tile_ops for k in op.tunable))
        )
        self._routes: dict[str, Routes] = {}
        for name, value in self._by_layer("route", route, GRADIENTS).items():
            with in_layer(name):
                self._routes[name] = read_route(value)
        self._tilings = self._by_layer("tiling", tiling, self._tiling_keys)
        for name, value in self._tilings.items():
            with in_layer(name):
                self._check_tiling(name, value)

    def _by_layer(self, argument: str, given: object, keys: Collection[str]) -> dict[str, Any]:
        """One value for all is under ""."""
        if not isinstance(given, Mapping) or all(key in keys for key in given):
            return {} if given is None else {"": given}
        names = dict.fromkeys(name for node in self._nodes for name in _modules(node.layer) if name)
        for name in sorted(given.keys() - names.keys(), key=lambda name: name in keys):
            if name in keys:
                raise ArgumentError(
                    f"{argument} has {name} beside the names of layers; put it in a layer's dict"
                )
            raise unknown(f"layer or {argument} key", name, [*keys, *names])
        return {name: value for name, value in given.items() if value is not None}

    def _check_tiling(self, name: str, tiling: Any) -> None:
        if is_tuned(tiling):
            return
        sizes: set[str] = set()
        for op in self._tile_ops(name) if isinstance(tiling, Mapping) else ():
            sizes |= op.read_tiling(
                {key: tiling[key] for key in op.tunable if key in tiling}
            ).keys()
        read_tiling(
            {k: v for k, v in tiling.items() if k not in sizes} if sizes else tiling, GRADIENTS
        )

    def _tile_ops(self, name: str) -> list[TileOp]:
        within = (node.op for node in self._nodes if name in _modules(node.layer))
        return [op for op in within if isinstance(op, TileOp)]

    def of(self, node: Node) -> Choice:
        """The innermost module that is named decides."""
        if not self._routes and not self._tilings:
            return Choice()
        modules, op = _modules(node.layer), node.op
        named = next((name for name in modules if name in self._routes), None)
        routes = self._routes[named] if named is not None and op._routed else {}
        tiling = next((self._tilings[name] for name in modules if name in self._tilings), None)
        if isinstance(tiling, Mapping):
            cube_keys = _CUBE_KEYS if op._routed else TilingRequest._fields
            keys = (*op.tunable, "cores") if isinstance(op, TileOp) else cube_keys
            tiling = {key: value for key, value in tiling.items() if key in keys}
        return Choice(routes, tiling, insists=bool(named) and named == node.layer)

    def words(self) -> list[str]:
        """For a run's title."""
        tuned = is_tuned(self._tilings.get(""))
        tiles = "tuned" if tuned else "chosen tiles"
        return ["chosen routes"] * bool(self._routes) + [tiles] * bool(self._tilings)

    def require_followed(self, kernels: Sequence[Launched]) -> None:
        """Nothing that was asked may come to nothing."""
        for name, routes in self._routes.items():
            taken = {kernel.route for kernel in kernels if name in _modules(kernel.layer)} - {None}
            for wanted in routes.values():
                if wanted not in taken and not (taken and wanted == FASTEST):
                    raise ArgumentError(
                        f"route {wanted!r} applies to no gradient of a convolution in "
                        f"{_place(name)}; --routes lists those that do"
                    )
        for name, tiling in self._tilings.items():
            own = (kernel for kernel in kernels if name in _modules(kernel.layer))
            asks = tiling and (name or not is_tuned(tiling)) and not self._tile_ops(name)
            if asks and all(kernel.unit == "vector" for kernel in own):
                raise ArgumentError(
                    f"tiling is {shown(tiling)}, but {_place(name)} runs no cube kernel"
                )


def _modules(layer: str) -> list[str]:
    """The layer, the modules around it from the innermost on, and "" for the network."""
    parts = layer.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _place(name: str) -> str:
    return f"layer {shown(name)}" if name else "the network"
