"""A traced tensor in the place of each real one that a captured call uses."""

import itertools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
)
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

from npusim import ops
from npusim.base.errors import ArgumentError, shown
from npusim.ops.operators.checks import CheckValue
from npusim.ops.operators.op import Value

from .known import Known, Source, uniform
from .recording import Recorder
from .sparse import SparseCalls, makes_sparse
from .surroundings import Place, Surroundings
from .tensors import (
    array_of,
    is_dense,
    is_foreign,
    is_sparse,
    local_of,
    outside,
    sharded_like,
    stored_like,
)

# What a run must give; what the call closes over; and what the model holds beside its state_dict.
Kind = Literal["input", "closure", "attribute"]
_SET_DATA = torch.Tensor.data.__set__


@dataclass
class Proxy:
    name: str
    kind: Kind
    real: Any
    fake: Any  # its first value
    traced: Any
    place: Place | None


class WrittenTwin(Exception):
    """The call writes to a tensor that it was given twice, so both must have one proxy."""


class _Functional(FunctionalTensorMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._linalg_check_errors.default:  # of an op that gives no numbers
            return None
        with torch._C.DisableTorchFunction():
            return super().__torch_dispatch__(func, types, args, kwargs)


class Proxies(TorchFunctionMode):  # type: ignore[misc]
    """As a mode, it swaps them into every call. `twins` are the ids of inputs that share one."""

    def __init__(
        self, recorder: Recorder, around: Surroundings, exits: ExitStack, twins: Collection[int]
    ) -> None:
        super().__init__()
        self.all: list[Proxy] = []
        self.functionalising = _Functional()
        self._recorder, self._around, self._exits, self._twins = recorder, around, exits, twins
        self._by_id: dict[int, Proxy] = {}
        self._weights = list(around.parameters)  # and the buffers of the state_dict
        self._owners: dict[int, tuple[Any, Any]] = {}  # the tensor keeps its id its own
        self._views: dict[int, Any] = {}
        self._reads_layouts = False
        self._sparse = SparseCalls(self, recorder)
        recorder.adopt = lambda real: self.of(real).fake

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if _has_sparse((*args, *kwargs.values())) or makes_sparse(name, kwargs):
            return self._sparse.call(func, args, kwargs)
        args = self._swapped(args)
        if name in ("stride", "storage_offset") and isinstance(args[0], FunctionalTensor):
            self._reads_layouts = True
        if name.startswith("as_strided") and not self._reads_layouts:
            self._require_own_layout(name, *args, **kwargs)
        if func == _SET_DATA:
            with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(args[0]):
                args[0].set_(args[1].detach())
            return None
        return func(*args, **{key: self._swapped(x) for key, x in kwargs.items()})

    def _require_own_layout(self, name: str, input: Any, *layout: Any, **named: Any) -> None:
        """A network's inputs are dense. Strides that the call reads from them allow for that."""
        place = 2 + (name == "as_strided_scatter")
        offset = layout[place] if len(layout) > place else named.get("storage_offset")
        fake = self.fake(input)
        with outside():
            for proxy in (p for p in self.all if torch._C._is_alias_of(fake, p.fake)):
                if not is_dense(proxy.real) or offset is not None and proxy.real.storage_offset():
                    raise ArgumentError(
                        f"{name} reads the storage of {shown(proxy.name)}, which is a view with "
                        f"strides {proxy.real.stride()} and offset {proxy.real.storage_offset()}; "
                        "give the whole tensor, and take the view inside the call"
                    )

    def _swapped(self, thing: Any) -> Any:
        if type(thing) in (list, tuple):
            return type(thing)(map(self._swapped, thing))
        return self.traced(thing) if isinstance(thing, torch.Tensor) else thing

    def traced(self, tensor: Any) -> Any:
        if id(tensor) in self._sparse.made:
            return self._sparse.made[id(tensor)][1]
        if not is_real(tensor):
            return tensor
        view = None if self.find(tensor) else self._as_view(tensor)
        return self.of(tensor).traced if view is None else view

    def _owner(self, real: Any) -> Any:
        """The weight whose memory this tensor shares, if it is none itself."""
        if id(real) not in self._owners:
            with outside():
                is_trained = isinstance(real, torch.nn.Parameter) or _is_trained_leaf(real)
                found = [] if is_trained else _sharing(real, self._weights)
            self._owners[id(real)] = real, found[0] if found else None
        return self._owners[id(real)][1]

    def _as_view(self, real: Any) -> Any:
        """So that `weight.detach().t()` follows the weight, and no network holds its bytes."""
        if (owner := self._owner(real)) is None:
            return None
        with outside():
            (start, end), (first, last) = _span(real), _span(owner)
            offset, rest = divmod(start - first, real.itemsize)
            is_within = first <= start and end <= last and not rest and is_dense(owner)
            if not is_within or real.dtype != owner.dtype or real.is_neg() or real.is_conj():
                return None
            layout, has_gradient = (real.shape, real.stride(), offset), not real.is_leaf
        base = self.of(owner).traced
        with torch._C.DisableTorchFunction(), self.functionalising:
            view = (base if has_gradient else base.detach()).as_strided(*layout)
        self._views[id(view)] = view
        return view

    def value(self, tensor: Any) -> Any:
        """What a tensor holds now."""
        return self._recorder.value(self.fake(tensor))

    def fake(self, tensor: Any) -> Any:
        tensor = local_of(self.traced(tensor))
        return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor

    def find(self, real: Any) -> Proxy | None:
        return self._by_id.get(id(real))

    def can_reach(self, real: Any) -> bool:
        """Whether it is a parameter of a module that the call could have run."""
        place = self._around.places.get(id(real))
        return bool(place and any(place.holder is m._parameters for m in self._around.modules))

    def of(self, real: Any) -> Proxy:
        if proxy := self.find(real):
            return proxy
        place = self._around.places.get(id(real))
        with outside():
            is_trained = isinstance(real, torch.nn.Parameter) or real.requires_grad
        kind: Kind = "attribute" if place and place.of_model and not is_trained else "closure"
        name = place.name if place else ""
        names = itertools.chain([name], (f"{name or 'tensor'}{n}" for n in itertools.count()))
        free = next(name for name in names if name and name not in self._recorder.draft.specs)
        return self._add(free, kind, real, place)

    def argument(self, name: str, real: Any) -> Any:
        """An input that is given twice has two names, for which a run may give different values."""
        if isinstance(real, CausalBias):
            return real
        first = self.find(real)
        proxy = self._add(name, "input", real, None)
        if first and id(real) in self._twins:
            draft, proxy.traced = self._recorder.draft, first.traced
            same = ops.Compare("eq")(draft.value(name), draft.value(first.name))
            where = f"the test that {name} equals {first.name}, as they are one tensor,"
            draft.apply(CheckValue(True, where), ops.ReduceAll()(same))
        return real if is_sparse(real) else proxy.traced

    def _add(self, name: str, kind: Kind, real: Any, place: Place | None) -> Proxy:
        with outside():
            if isinstance(real, torch.nn.parameter.UninitializedTensorMixin):
                raise ArgumentError(f"{name} is lazy and has no shape; call the model once")
            local = local_of(real)
            known = _known(name, kind, real) if local is real else None
            fake = self._recorder.input(name, stored_like(local), known)
            # What a call closes over is trained only if it is a leaf, as in PyTorch.
            wants_gradient = real.requires_grad and (real.is_leaf or kind == "input")
            hooks = real._backward_hooks or {}, real._post_accumulate_grad_hooks or {}
            if real.requires_grad and real.is_leaf:  # an autograd Function may be given it as it is
                self._exits.callback(setattr, real, "grad", real.grad)
                real.grad = None
        with self.functionalising:  # which is off within a dispatch
            traced = sharded_like(real, functional(fake)).requires_grad_(wants_gradient)
        for hook in hooks[0].values() if wants_gradient else ():
            traced.register_hook(hook)
        for hook in hooks[1].values() if wants_gradient else ():
            traced.register_post_accumulate_grad_hook(hook)
        self.all.append(Proxy(name, kind, real, fake, traced, place))
        self._by_id.setdefault(id(real), self.all[-1])
        return self.all[-1]

    def enter_model(self, model: Any) -> None:
        """Put them in the model's state_dict, under its names."""
        state: dict[int, Any] = {}
        for prefix, module in model.named_modules():
            for own in (module._parameters, module._buffers):
                for key, real in own.items():
                    if real is None or key in module._non_persistent_buffers_set:
                        continue
                    if id(real) not in state:
                        name = f"{prefix}.{key}" if prefix else key
                        state[id(real)] = self.argument(name, real)
                        self.all[-1].place = Place(name, own, key)
                        self._weights.append(real)
                    own[key] = state[id(real)]

    def changed(self) -> dict[str, Value]:
        """The new values of those that the call wrote to, or assigned anew."""
        self._require_views_kept()
        found = {}
        for proxy in list(self.all):
            now = proxy.traced
            if proxy.place and isinstance(proxy.place.holder, dict):
                held: Any = proxy.place.holder.get(proxy.place.key)
                if isinstance(local_of(held), FunctionalTensor):
                    fits = (held.shape, held.dtype) == (now.shape, now.dtype)
                    now = held if fits or proxy.kind == "input" else now
            if (value := self.value(now)).name != proxy.name:
                found[proxy.name] = value
        return found

    def _require_views_kept(self) -> None:
        for real, owner in self._owners.values():
            place = self._around.places.get(id(real))
            if owner is not None and place and isinstance(place.holder, dict):
                held = place.holder.get(place.key)
                if isinstance(held, FunctionalTensor) and id(held) not in self._views:
                    raise self._shared(place.name, owner, "the call assigns to it")

    def _shared(self, name: str, owner: Any, why: str) -> ArgumentError:
        place = self._around.places.get(id(owner))
        return ArgumentError(
            f"{shown(name)} shares memory with {shown(place.name if place else 'a weight')}, but "
            f"{why}; clone it, or take the view inside the call"
        )

    def require_updates_apart(self) -> None:
        """As `require_apart`, for what the optimiser writes."""
        reals = [proxy.real for proxy in self.all]
        updated = [proxy for proxy in self.all if proxy.name in self._recorder.draft.outputs]
        with outside():
            spans = np.array([_span(real) for real in reals] if updated else [], np.int64)
            for proxy in updated:
                start, end = _span(proxy.real)
                near = np.flatnonzero((spans[:, 0] < end) & (start < spans[:, 1]))
                if others := _sharing(proxy.real, [reals[at] for at in near]):
                    raise ArgumentError(
                        f"the step updates {shown(proxy.name)}, which shares memory with "
                        f"{shown(self.of(others[0]).name)}; keep one tensor, and take the view "
                        "inside the call"
                    )

    def require_apart(self) -> None:
        """A write to one tensor must not be one to another."""
        written = [p for p in self.all if self.value(p.traced).name != p.name]
        with outside():
            spans = {id(p): _span(p.real) for p in self.all} if written else {}
        for proxy, other in itertools.product(written, self.all):
            (start, end), (first, last) = spans[id(proxy)], spans[id(other)]
            if proxy.traced is other.traced or max(start, first) >= min(end, last):
                continue
            if proxy.real is other.real:
                raise WrittenTwin(id(proxy.real))
            with outside():
                overlap = _overlap(proxy.real, other.real)
            if overlap:
                raise ArgumentError(
                    f"the call writes to {shown(proxy.name)}, which shares memory with "
                    f"{shown(other.name)}; give one tensor, and take the view inside the call"
                )

    def settle(self) -> None:
        """Give the network the values of those that are no inputs of the user's."""
        draft = self._recorder.draft
        used = {name for node in draft.nodes for name in node.reads}
        used.update(draft.outputs.values(), draft.outputs, draft.state.values())
        for proxy in (proxy for proxy in self.all if proxy.kind != "input"):
            if proxy.name in used and (owner := self._owner(proxy.real)) is not None:
                raise self._shared(proxy.name, owner, "is no plain view of it")
            is_constant = proxy.kind == "attribute" and proxy.name not in draft.outputs
            real = local_of(proxy.real)
            has_values = not real.is_meta and not is_foreign(real)
            if is_constant or proxy.name not in used:
                draft.inputs.remove(proxy.name)
            if proxy.name in used and is_constant:
                unknown = np.zeros(0, np.uint8)
                draft.constants[proxy.name] = array_of(real) if has_values else unknown
                draft.orders.pop(proxy.name, None)
            elif proxy.name in used and has_values:
                draft.defaults[proxy.name] = array_of(real)


def is_real(tensor: Any) -> bool:
    """A CausalBias is a tensor only in name: attention makes its mask from its sizes."""
    tensor = local_of(tensor)
    is_traced = isinstance(tensor, FunctionalTensor | FakeTensor | CausalBias)
    return not is_traced and not torch._is_functional_tensor(tensor)


def _has_sparse(thing: Any) -> bool:
    if type(thing) in (list, tuple):
        return any(map(_has_sparse, thing))
    return isinstance(thing, torch.Tensor) and is_real(thing) and is_sparse(thing)


def functional(fake: Any) -> Any:
    return FunctionalTensor.to_functional(fake)


def _known(name: str, kind: Kind, real: Any) -> Known | None:
    if real.is_meta and name.endswith("num_batches_tracked"):
        return uniform(real, 0, Source.GIVEN)  # a batch norm without a momentum divides by it
    if real.is_meta or isinstance(real, torch.nn.Parameter) or is_sparse(real):
        return None
    values: Callable[[], Any] = lambda: real.detach().to("cpu", copy=True)  # noqa: E731
    return Known(values, source=Source.ATTRIBUTE if kind == "attribute" else Source.GIVEN)


def _span(tensor: Any) -> tuple[int, int]:
    """From its first byte to its last. A meta tensor has no address, but can be given twice."""
    tensor = local_of(tensor)
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return -id(tensor), 1 - id(tensor)
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.itemsize


def _is_trained_leaf(tensor: Any) -> bool:
    """A view that was taken of a weight under `no_grad` also calls itself a leaf."""
    base = tensor._base
    return bool(
        tensor.requires_grad and tensor.is_leaf and (base is None or not base.requires_grad)
    )


def _sharing(tensor: Any, others: Collection[Any]) -> list[Any]:
    """Those that have a byte in common with it."""
    start, end = _span(tensor)
    lazy = torch.nn.parameter.UninitializedTensorMixin
    spans = ((x, *_span(x)) for x in others if x is not tensor and not isinstance(x, lazy))
    return [x for x, first, last in spans if first < end and start < last and _overlap(tensor, x)]


def _overlap(a: Any, b: Any) -> bool:
    """Columns of one matrix lie between each other, and share nothing."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return np.shares_memory(
        *(t.detach().view(bits.get(t.itemsize, t.dtype)).numpy() for t in map(local_of, (a, b)))
    )
