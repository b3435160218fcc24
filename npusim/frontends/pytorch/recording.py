"""PyTorch's fake tensors, which know shapes and types, with a node of ours for each op on them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.base.errors import in_layer
from npusim.ops.graph.draft import Draft
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.checks import CheckTrue
from npusim.ops.operators.op import Value
from npusim.ops.operators.skipped import Skipped

from ..shaping import reshape
from . import aten, aten_layers
from .branches import Branches, NeedsValues
from .decompositions import decomposition, functional_twin
from .known import Known, Source, uniform, without_nans
from .lacking import results_of, skipped_op
from .site import BOUND, FROM_OTHER_RANKS, Rule, Site
from .tensors import array_of, is_foreign, spec_of

RULES = aten.RULES | aten_layers.RULES
NEEDS_VALUES = (
    NeedsValues,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_A = torch.ops.aten


class Recorder(FakeTensorMode):  # type: ignore[misc]
    """`where` gives the layer and the phase of the op that is being dispatched."""

    def __init__(self, math: str, where: Callable[[], tuple[str, str]]):
        super().__init__(allow_non_fake_inputs=True, static_shapes=True)
        self.draft, self._where = Draft(), where
        self.adopt: Callable[[Any], Any] = self.constant  # gives the fake for a real tensor
        self._site = Site(self.draft, math, _seed)
        self._branches = Branches(self)
        self._values: dict[int, tuple[Any, Value | None]] = {}  # the tensor keeps its id its own
        self._constants: dict[int, tuple[Any, Any]] = {}
        self._known: dict[int, Known] = {}
        self._quiet = False
        self._doubles = 0  # float64 tensors that decompositions have made
        self._decomposing: list[Any] = []

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        before, self._quiet = self._quiet, True
        try:
            with self:
                yield
        finally:
            self._quiet = before

    def fake(self, like: Any, value: Value | None, known: Known | None = None) -> Any:
        """On the CPU wherever `like` is, so that PyTorch takes the same paths."""
        with self.unrecorded():
            order = aten.memory_order(like) or tuple(range(like.ndim))
            fake = torch.empty_permuted(like.shape, order, dtype=like.dtype, device="cpu")
        self._bind(fake, value, known)
        return fake

    def input(self, name: str, tensor: Any, known: Known | None = None) -> Any:
        fake = self.fake(tensor, self.draft.input(name, spec_of(tensor)), known)
        if order := aten.memory_order(fake):
            self.draft.orders[name] = order
        return fake

    def constant(self, tensor: Any) -> Any:
        """The fake for a tensor that the code spells out. On the meta device it has no values."""
        if id(tensor) not in self._constants:
            if tensor.is_meta or is_foreign(tensor):
                value = self.draft.unknown_constant(spec_of(tensor))
            else:
                with unset_fake_temporarily():
                    value = self.draft.constant(array_of(tensor))
            known = None if tensor.is_meta else Known(tensor.detach)
            self._constants[id(tensor)] = tensor, self.fake(tensor, value, known)
        return self._constants[id(tensor)][1]

    def _bind(self, fake: Any, value: Value | None, known: Known | None = None) -> None:
        self._values[id(fake)] = fake, value
        self._known.pop(id(fake), None)
        if known:
            self._known[id(fake)] = known
        if fake.dtype == torch.float64 and self._decomposing:
            self._doubles += 1
        elif fake.dtype == torch.float64:
            warnings.warn("the chips have no float64, so float32 takes its place", stacklevel=2)

    def value(self, fake: Any, exact: bool = True) -> Any:
        """With `exact`, in PyTorch's type for it, which an op of ours may not have given."""
        value = self._values[id(fake)][1]
        if exact and value and value.dtype != spec_of(fake).dtype:
            return cast_to(value, spec_of(fake).dtype)
        return value

    def known(self, fake: Any) -> Known | None:
        return self._known.get(id(fake))

    def learn(self, fake: Any, known: Known) -> None:
        self._known[id(fake)] = known

    @property
    def has_pools(self) -> bool:
        """Whether a max pool has run on the kernel that keeps a mask."""
        return bool(self._site.pools)

    @property
    def is_decomposing(self) -> bool:
        return bool(self._decomposing)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._quiet or func.namespace in ("prim", "profiler"):
            return super().__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            if func in (_A.lift_fresh.default, _A.lift_fresh_copy.default):
                return args[0] if id(args[0]) in self._values else self.constant(args[0])
            args, kwargs = tree_map_only(torch.Tensor, self.own, (args, kwargs))
            if "device" in kwargs:
                kwargs = kwargs | {"device": torch.device("cpu")}
            self.draft.layer, self.draft.phase = self._where()
            with in_layer("" if self._decomposing else self.draft.layer):
                return self._call(func, args, kwargs)

    def own(self, tensor: Any) -> Any:
        if id(tensor) in self._values:
            return tensor
        return self.constant(tensor) if self._decomposing else self.adopt(tensor)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (found := self._branches.follow(func, args, kwargs)) is not NotImplemented:
            return found
        if func.overloadpacket is _A._assert_async:
            message = args[1] if len(args) > 1 else "an assertion of the model fails"
            self.draft.apply(CheckTrue(message), self.value(args[0]))
            return None
        if func._schema.is_mutable and (twin := functional_twin(func)):
            return self._mutate(func, twin, args, kwargs)
        with self.unrecorded():
            result = results_of(func, args, kwargs)
        results = [
            leaf for leaf in tree_leaves(result) if leaf is None or isinstance(leaf, FakeTensor)
        ]
        if not any(fake is not None for fake in results):
            return result
        call = self.call_of(func, args, kwargs, results)
        values = self._translate(func, args, kwargs, results)
        for place, (fake, value) in enumerate(zip(results, values, strict=True)):
            if fake is not None:
                self._bind(fake, value, call if fake is result else _part(call, place))
        return result

    def call_of(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any] = ()
    ) -> Known | None:
        """The same call on real values, if they are known."""
        if func.overloadpacket in FROM_OTHER_RANKS:
            return None
        name = func.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_") or name in ("fill", "zero", "copy"):
            args = (uniform(args[0], 0), *args[1:])  # only its shape and type count
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        if all(id(tensor) in self._known for tensor in tensors):
            args, kwargs = tree_map_only(FakeTensor, self.known, (args, kwargs))
            made = sum(fake.numel() for fake in results if fake is not None)
            return Known(func, args, kwargs, elements=0 if func.is_view else made)
        answer = without_nans(func, args)
        return None if answer is None else uniform(results[0], answer, Source.GIVEN)

    def stand_in(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], real: Any) -> Any:
        """For an op that we lack, with the shapes of these real results."""
        result = tree_map_only(torch.Tensor, lambda tensor: self.fake(tensor, None), real)
        results, call = tree_leaves(result), self.call_of(func, args, kwargs)
        for place, value in enumerate(self._skip(func, args, kwargs, results)):
            self._bind(results[place], value, _part(call, place))
        return result

    def give(self, op: Skipped, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """Make these fakes the results of a stand-in."""
        values = self.draft.apply(op, *map(self.value, inputs), None)
        for fake, value in zip(results, values, strict=True):
            self._bind(fake, value)

    def _mutate(self, func: Any, twin: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Functionalisation leaves only whole tensors to write: in decompositions, and op by op."""
        names = [argument.name for argument in func._schema.arguments if argument.is_out]
        targets = [kwargs[name] for name in names] or tree_leaves(args[0])
        given = {key: value for key, value in kwargs.items() if key not in names}
        found = self._call(twin, *_with_defaults(func, twin, args, given))
        for target, result in zip(targets, tree_leaves(found), strict=False):
            if target.shape != result.shape:
                with self.unrecorded():
                    target.resize_(result.shape)
            same_type = target.dtype == result.dtype
            self._bind(target, self.value(result), self.known(result) if same_type else None)
        if not func._schema.returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _translate(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> Sequence[Value | None]:
        present = [fake for fake in results if fake is not None]
        name = func.overloadpacket.__name__
        copies_a_view = torch.Tag.view_copy in func.tags
        rule = RULES.get(name.removesuffix("_copy") if copies_a_view else name)
        rule = BOUND.get(func.overloadpacket, rule if func.namespace == "aten" else None)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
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
                    return list(map(_shaped, found, results))
        return self._skip(func, args, kwargs, results)

    def _skip(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> list[Value | None]:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        op = skipped_op(func, args, kwargs, [fake for fake in results if fake is not None])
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
        nodes, first = self.draft.nodes, len(self.draft.nodes)
        doubles = self._doubles
        self._decomposing.append(func)
        try:
            with self:
                found = way(*args, **kwargs)
            made = [x for x in tree_leaves(found) if x is None or isinstance(x, torch.Tensor)]
            values = [None if fake is None else self.value(self.own(fake)) for fake in made]
            if self._doubles > doubles and not _has_floats((args, kwargs, made)):
                found = NotImplemented  # in float32 its integers would not be exact
        except (RuntimeError, AssertionError, NeedsValues):  # it does not take this case
            found = NotImplemented
        finally:
            self._decomposing.pop()
        if found is NotImplemented or any(isinstance(node.op, Skipped) for node in nodes[first:]):
            nodes[first:] = [node for node in nodes[first:] if node.outputs]  # but for its checks
            return NotImplemented
        return values


def _has_floats(tree: Any) -> bool:
    return any(torch.is_tensor(leaf) and leaf.is_floating_point() for leaf in tree_leaves(tree))


def _shaped(value: Value | None, fake: Any) -> Any:
    """A decomposition may give an axis of one more or less than the op."""
    fits = value and fake is not None and prod(value.shape) == fake.numel()
    return reshape(value, fake.shape) if value and fits else value


def _part(call: Known | None, place: int) -> Known | None:
    return call and Known(lambda found: tree_leaves(found)[place], [call])


def _with_defaults(
    func: Any, twin: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """An op that writes in place may have a default that its twin lacks."""
    later = zip(
        func._schema.arguments[len(args) :], twin._schema.arguments[len(args) :], strict=False
    )
    lacking = [a for a, b in later if not b.has_default_value() and not b.kwarg_only]
    return [*args, *(argument.default_value for argument in lacking)], kwargs


def _seed() -> int:
    """From PyTorch's generator, so that `manual_seed` repeats a run and checkpoints a mask."""
    with unset_fake_temporarily():
        return int(torch.randint(2**31, (), device="cpu"))
