"""`capture`: a call of a model and its backward pass, on fake tensors, functionalised."""

import itertools
import re
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.base.errors import ArgumentError, Error, shown
from npusim.ops.graph.anatomy import Anatomy
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.host import allow_one_step
from npusim.ops.graph.recipe import Recipe
from npusim.ops.graph.training import finish_step, note_step, optimiser_named

from .autocast import callers_type
from .branches import NeedsValues, needs_values
from .distributed import Distributed
from .draws import middling_draws
from .gradients import gradients_of
from .names import ModuleNames
from .optimisers import OptimiserTrace, require_traceable
from .patching import patched
from .paths import same_paths
from .proxies import Proxies, WrittenTwin
from .recording import NEEDS_VALUES, Recorder
from .surroundings import Surroundings
from .tensors import is_sharded


class Request(NamedTuple):
    model: Any
    inputs: Any
    loss: Callable[[Any], Any] | None
    backward: bool
    optimizer: Any
    autocast: str | None
    math: str
    recipe: Recipe
    parallel: Collection[str]  # the keys of it that the caller gave


def capture(request: Request) -> Draft:
    if request.autocast is None and (dtype := callers_type()):
        request = request._replace(autocast=str(dtype).removeprefix("torch."))
    try:
        return _with_twins(request)
    except NeedsValues as first:
        # As in torch.export: libraries see this flag, and then take ways that need no values.
        with patched(torch.compiler, "_is_compiling_flag", True):
            try:
                return _with_twins(request)
            except NeedsValues:
                raise first from None


def _with_twins(request: Request) -> Draft:
    twins: set[int] = set()
    while True:
        try:
            return _Tracer(request, twins).trace()
        except WrittenTwin as twin:
            twins.update(twin.args)


class _Tracer:
    def __init__(self, request: Request, twins: Collection[int]) -> None:
        self._request, self._exits = request, ExitStack()
        model, optimizer = request.model, request.optimizer
        self._module = model if isinstance(model, torch.nn.Module) else None
        self._is_instance = isinstance(optimizer, torch.optim.Optimizer)
        if self._is_instance:
            require_traceable(optimizer)
        self._update = None if self._is_instance else optimiser_named(optimizer)
        self._inputs = _by_name(request.inputs)
        self._names, self._recorder = ModuleNames(self._module), Recorder(request.math, self._where)
        self._around = Surroundings(model, self._inputs, request.loss, optimizer)
        self._proxies = Proxies(self._recorder, self._around, self._exits, twins)
        draft = self._recorder.draft
        draft.recipe = request.recipe
        self._distributed = Distributed(draft, self._around.modules, lambda: self._phase)
        self._phase, self._outside = "forward", ""

    def _where(self) -> tuple[str, str]:
        node = torch._C._current_autograd_node()
        inside = self._names.current or (self._names.made(node) if node else "")
        return inside or self._outside, self._phase

    def trace(self) -> Draft:
        with self._exits, _at_users_line(), ExitStack() as stack:
            self._exits.callback(self._around.restore)
            for hook in self._names.hooks():
                stack.callback(hook.remove)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")  # ours
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._request.backward))
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            modes = self._recorder, self._proxies.functionalising, self._proxies
            for context in (middling_draws(), same_paths(), *modes, self._distributed.tracing()):
                stack.enter_context(context)
            gradients, changed = self._step()
            frozen = self._around.changed_numbers()
        draft = self._recorder.draft
        if frozen:
            allow_one_step(
                draft,
                f"the step changes the Python number {shown(frozen[0])}, which a network cannot "
                "follow, so only its first step has numbers; capture each step anew, keep the "
                "number in a tensor, or use offload(step=True)",
            )
        draft.outputs |= changed
        trained = (p.name for p in self._proxies.all if isinstance(p.real, torch.nn.Parameter))
        finish_step(draft, gradients, dict.fromkeys(trained, self._update), list(changed))
        self._proxies.require_updates_apart()
        self._proxies.settle()
        draft.about = self._about()
        self._distributed.finish(self._request.parallel)
        return draft

    def _step(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The gradients, and the new values of what the step changes."""
        request, proxies, draft = self._request, self._proxies, self._recorder.draft
        inputs = {name: self._argument(name, value) for name, value in self._inputs.items()}
        self._note_data(inputs)
        if self._module is not None:
            proxies.enter_model(self._module)
        dtype = getattr(torch, request.autocast or "bfloat16")
        with torch.autocast("cpu", dtype, enabled=request.autocast is not None):
            is_named = isinstance(request.inputs, Mapping)
            output = request.model(**inputs) if is_named else request.model(*inputs.values())
            self._outside = "loss"
            total = _loss(output, request.loss) if request.backward or request.loss else None
        torch.clear_autocast_cache()
        tensors = [] if request.backward else _tensors(output)
        named = {f"output{number}": tensor for number, tensor in enumerate(tensors)}
        named |= {} if total is None else {"loss": total}
        draft.outputs = {name: proxies.value(tensor).name for name, tensor in named.items()}
        self._phase = "backward" if request.backward else "forward"
        found = gradients_of(total, proxies, self._names) if request.backward else {}
        is_read = request.optimizer is not None or request.recipe.clip_grad_norm is not None
        found = self._distributed.reduced(found, proxies, is_read)
        proxies.require_apart()
        gradients = {name: proxies.value(tensor) for name, tensor in found.items()}
        changed = proxies.changed()
        note_step(draft, gradients, {name: value.name for name, value in changed.items()})
        if self._is_instance:
            self._phase = self._outside = draft.layer = draft.phase = "optimizer"
            new = OptimiserTrace(request.optimizer, self._recorder, proxies, found).trace()
            gradients = {name: new.pop(f"grad.{name}", old) for name, old in gradients.items()}
            changed = {name: new[name] for name in gradients if name in new} | changed | new
        return gradients, {name: value.name for name, value in changed.items()}

    def _note_data(self, inputs: Mapping[str, Any]) -> None:
        """So far, the draft has only the call's own inputs."""
        draft = self._recorder.draft
        shapes = {name: draft.specs[name].shape for name in draft.inputs}
        # A DTensor's samples are those of all its shards.
        wholes = {name: tuple(x.shape) for name, x in inputs.items() if is_sharded(x)}
        shapes |= wholes
        first, ids = next(iter(shapes.values()), ()), shapes.get("input_ids")
        draft.anatomy = Anatomy(
            data=tuple(name for name, shape in shapes.items() if shape),
            samples=first[0] if first else None,
            tokens=prod(ids) if ids else None,
        )

    def _argument(self, name: str, value: Any) -> Any:
        """With proxies for its tensors. Those within a list or a dict are numbered."""
        if isinstance(value, np.ndarray):
            raise ArgumentError(f"{name} is a NumPy array; give torch.from_numpy({name})")
        if isinstance(value, torch.Tensor):
            return self._proxies.argument(name, value)
        numbers = itertools.count()
        return tree_map_only(
            torch.Tensor, lambda t: self._proxies.argument(f"{name}.{next(numbers)}", t), value
        )

    def _about(self) -> str:
        request = self._request
        kind = type(request.optimizer).__name__ if self._is_instance else None
        kind = kind or (self._update.label if self._update else "no optimiser")
        work = f"training step with {kind}" if request.backward else "one call"
        return f"{request.autocast} autocast, {work}" if request.autocast else work


def _by_name(inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if not isinstance(inputs, torch.Tensor | tuple | list):
        raise ArgumentError(f"inputs is {shown(inputs)}, but must be a tensor, a tuple or a dict")
    listed = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    return {f"input{number}": value for number, value in enumerate(listed)}


def _tensors(output: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _loss(output: Any, loss: Callable[[Any], Any] | None) -> Any:
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None and own is None:
        sums = [t if t.ndim == 0 else t.sum() for t in _tensors(output) if t.is_floating_point()]
        own = sum(sums[1:], sums[0]) if sums else None
    total: Any = own if loss is None else loss(output)
    if not isinstance(total, torch.Tensor) or total.numel() != 1:
        what = (
            f"has shape {tuple(total.shape)}" if hasattr(total, "shape") else f"is {shown(total)}"
        )
        raise ArgumentError(f"the loss {what}, but must be one number; give loss=a function")
    return total


@contextmanager
def _at_users_line() -> Iterator[None]:
    """PyTorch's own ways of saying that a fake tensor has no values."""
    try:
        yield
    except Error:
        raise
    except RuntimeError as error:
        reads_memory = re.search(r"\.(numpy|tolist)\(\)|data pointer", str(error))
        if not isinstance(error, NEEDS_VALUES) and not reads_memory:
            raise
        raise needs_values(traceback.extract_tb(error.__traceback__)) from None
