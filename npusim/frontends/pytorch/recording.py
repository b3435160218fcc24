"""PyTorch's fake tensors, which know shapes and types, with a node of ours for each op on them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.base.errors import in_layer
from npusim.ops.graph.draft import Draft
from npusim.ops.op import Value
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.skipped import Skipped

from . import aten, aten_layers
from .binding import BOUND
from .decompositions import decomposition, functional_twin
from .site import Rule, Site
from .tensors import array_of, is_foreign, spec_of

RULES = aten.RULES | aten_layers.RULES
_A = torch.ops.aten
_MASKED = (_A.index.Tensor, _A.index_put.default, _A.index_put_.default)
_NEED_VALUES = (_A._local_scalar_dense.default, _A.equal.default, _A.is_nonzero.default)
_MOST_KNOWN = 2**22  # elements of a tensor that is worked out on the host, to settle a branch


def _ctc_results(log_chances: Any, targets: Any, *_: Any) -> Any:
    """The losses, and the table of sums at the most that any lengths could need."""
    time, batch = log_chances.shape[:2]
    return log_chances.new_empty(batch), log_chances.new_empty(
        batch, time, 2 * targets.shape[-1] + 1
    )


# The results of ops that fake tensors would need values for.
_SHAPES: dict[Any, Callable[..., Any]] = {
    _A._ctc_loss: _ctc_results,
    _A._ctc_loss_backward: lambda dy, log_chances, *_: torch.empty_like(log_chances),
}


class Recorder(FakeTensorMode):  # type: ignore[misc]
    """`where` gives the layer and the phase of the op that is being dispatched."""

    def __init__(self, math: str, seed: Callable[[], int], where: Callable[[], tuple[str, str]]):
        super().__init__(allow_non_fake_inputs=True, static_shapes=True)
        self.draft, self._where = Draft(), where
        self._site = Site(self.draft, math, seed)
        self._values: dict[int, tuple[Any, Value | None]] = {}  # the tensor keeps its id its own
        self._fakes: dict[int, tuple[Any, Any]] = {}
        # For a tensor that no input went into: how to work it out, should a branch depend on it.
        self._recipes: dict[int, Callable[[], Any]] = {}
        self._quiet = False
        self._decomposing: list[Any] = []

    @contextmanager
    def _unrecorded(self) -> Iterator[None]:
        before, self._quiet = self._quiet, True
        try:
            with self:
                yield
        finally:
            self._quiet = before

    def _like(self, tensor: Any) -> Any:
        """On the CPU wherever the tensor is, so that PyTorch takes the same paths."""
        with self._unrecorded():
            if aten.memory_order(tensor) is None:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            order = aten.memory_order(tensor)
            return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu")

    def input(self, name: str, tensor: Any) -> Any:
        fake = self._like(tensor)
        self._bind(fake, self.draft.input(name, spec_of(tensor)))
        if order := aten.memory_order(fake):
            self.draft.orders[name] = order
        return fake

    def constant(self, tensor: Any) -> Any:
        """The fake for a tensor from outside. One on the meta device has no values to carry."""
        if id(tensor) not in self._fakes:
            fake = self._like(tensor)
            self._fakes[id(tensor)] = tensor, fake
            if not tensor.is_meta:
                self._recipes[id(fake)] = tensor.detach
            if tensor.is_meta or is_foreign(tensor):
                self._bind(fake, self.draft.unknown_constant(spec_of(tensor)))
            else:
                with unset_fake_temporarily():
                    self._bind(fake, self.draft.constant(array_of(tensor)))
        return self._fakes[id(tensor)][1]

    def _bind(self, fake: Any, value: Value | None) -> None:
        self._values[id(fake)] = fake, value
        if fake.dtype == torch.float64:
            warnings.warn("the chips have no float64, so float32 takes its place", stacklevel=2)

    def value(self, fake: Any, exact: bool = True) -> Any:
        """With `exact`, in PyTorch's type for it, which an op of ours may not have given."""
        value = self._values[id(fake)][1]
        if exact and value and value.dtype != spec_of(fake).dtype:
            return cast_to(value, spec_of(fake).dtype)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._quiet or func.namespace in ("prim", "profiler"):
            return super().__torch_dispatch__(func, types, args, kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self.own, (args, kwargs))
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("cpu")}
        self.draft.layer, self.draft.phase = self._where()
        with in_layer("" if self._decomposing else self.draft.layer):
            return self._call(func, args, kwargs)

    def own(self, tensor: Any) -> Any:
        return tensor if id(tensor) in self._values else self.constant(tensor)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        known = all(id(tensor) in self._recipes for tensor in tensors)
        if func in _MASKED:
            args = (args[0], self._unmasked(args[1]), *args[2:])
        elif known and (func in _NEED_VALUES or torch.Tag.dynamic_output_shape in func.tags):
            found = self._recipe(func, args, kwargs)()
            return tree_map_only(torch.Tensor, self.constant, found)
        if func is _A.lift_fresh.default:
            return args[0]
        if func._schema.is_mutable and (twin := functional_twin(func)):
            return self._mutate(func, twin, args, kwargs)
        with self._unrecorded():
            result = _SHAPES.get(func.overloadpacket, func)(*args, **kwargs)
        results = [
            leaf for leaf in tree_leaves(result) if leaf is None or isinstance(leaf, FakeTensor)
        ]
        if not any(fake is not None for fake in results):
            return result
        values = self._translate(func, args, kwargs, tensors, results)
        recipe = self._recipe(func, args, kwargs) if known else None
        for place, (fake, value) in enumerate(zip(results, values, strict=True)):
            if fake is not None:
                self._bind(fake, value)
                if recipe and fake.numel() <= _MOST_KNOWN:
                    self._recipes[id(fake)] = lambda at=place: tree_leaves(recipe())[at]  # type: ignore[misc]
        return result

    def _recipe(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
        given = tree_map_only(
            FakeTensor, lambda fake: _Later(self._recipes[id(fake)]), (args, kwargs)
        )

        @cache
        def work_out() -> Any:
            with unset_fake_temporarily(), torch.random.fork_rng([]):
                args, kwargs = tree_map_only(_Later, lambda later: later.get(), given)
                torch.manual_seed(0)
                found = func(*args, **kwargs)
                if torch.Tag.nondeterministic_seeded not in func.tags:
                    return found
                warnings.warn(
                    "a branch of the model depends on a random number; the step is that of a "
                    "middling draw",
                    stacklevel=2,
                )
                return (
                    found.fill_(0.5)
                    if func.overloadpacket is _A.rand and found.numel() == 1
                    else found
                )

        return work_out

    def _unmasked(self, indices: Sequence[Any]) -> list[Any]:
        """A mask that no input went into selects known places."""
        found: list[Any] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool and id(index) in self._recipes:
                with unset_fake_temporarily():
                    places = self._recipes[id(index)]().nonzero(as_tuple=True)
                found += map(self.constant, places)
            else:
                found.append(index)
        return found

    def _mutate(self, func: Any, twin: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Functionalisation leaves only whole tensors to write: in decompositions, and op by op."""
        names = [argument.name for argument in func._schema.arguments if argument.is_out]
        targets = [kwargs[name] for name in names] or tree_leaves(args[0])
        found = self._call(twin, args, {k: v for k, v in kwargs.items() if k not in names})
        for target, result in zip(targets, tree_leaves(found), strict=False):
            if target.shape != result.shape:
                with self._unrecorded():
                    target.resize_(result.shape)
            self._bind(target, self.value(result))
            self._recipes.pop(id(target), None)
        return (
            None
            if not func._schema.returns
            else targets[0]
            if len(targets) == 1
            else tuple(targets)
        )

    def _translate(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: Sequence[Any],
        results: Sequence[Any],
    ) -> Sequence[Value | None]:
        present = [fake for fake in results if fake is not None]
        name = func.overloadpacket.__name__
        copies_a_view = torch.Tag.view_copy in func.tags
        rule = RULES.get(name.removesuffix("_copy") if copies_a_view else name)
        rule = BOUND.get(func.overloadpacket, rule if func.namespace == "aten" else None)
        if not any(map(is_foreign, (*tensors, *present))) and func is not _A.view.dtype:
            if rule:
                found = self._apply(rule, func, args, kwargs, present)
                if found is not NotImplemented:
                    return [found] if isinstance(found, Value) else list(found)[: len(results)]
            if name.startswith("_foreach_"):
                return self._each(getattr(_A, name.removeprefix("_foreach_")), args, kwargs)
            if (way := decomposition(func)) and func not in self._decomposing:
                found = self._decompose(func, way, args, kwargs)
                if found is not NotImplemented:
                    return list(found)
        op = Skipped(str(func.overloadpacket), tuple(map(spec_of, present)))
        made = iter(self.draft.apply(op, *map(self.value, tensors), None))
        return [None if fake is None else next(made) for fake in results]

    def _apply(self, rule: Rule, func: Any, args: Any, kwargs: Any, results: Any) -> Any:
        later = func._schema.arguments[len(args) :]
        given = [*args, *(kwargs.get(a.name, a.default_value) for a in later)]
        exact = func.overloadpacket.__name__ not in aten_layers.TAKE_ANY_TYPE
        site = replace(
            self._site,
            overload=func._overloadname,
            tensors=given,
            results=results,
            specs=list(map(spec_of, results)),
            changed={},
        )
        found = rule(site, *tree_map_only(FakeTensor, lambda fake: self.value(fake, exact), given))
        for place, value in site.changed.items():
            self._bind(given[place], value)
        return found

    def _each(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
        found = []
        for place in range(len(args[0])):
            own = [arg[place] if isinstance(arg, list | tuple) else arg for arg in args]
            scaled = op in (_A.addcmul, _A.addcdiv) and len(own) == 4
            with self:
                found.append(op(*own[:3], value=own[3]) if scaled else op(*own, **kwargs))
        return list(map(self.value, found))

    def _decompose(self, func: Any, way: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """If it leads to an op that we lack, it is this one that is listed."""
        first = len(self.draft.nodes)
        self._decomposing.append(func)
        try:
            with self:
                found = way(*args, **kwargs)
        except (RuntimeError, AssertionError):  # it needs values, or does not take this case
            found = NotImplemented
        finally:
            self._decomposing.pop()
        if found is NotImplemented or any(
            isinstance(n.op, Skipped) for n in self.draft.nodes[first:]
        ):
            return NotImplemented
        leaves = [
            leaf for leaf in tree_leaves(found) if leaf is None or isinstance(leaf, torch.Tensor)
        ]
        return [None if fake is None else self.value(self.own(fake)) for fake in leaves]


class _Later:
    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get
