"""`capture`: a call of a model and its backward pass, on fake tensors, functionalised."""

import contextlib
import itertools
import re
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    disable_functional_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from npusim.base.errors import ArgumentError, Error, shown
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.training import finish_step

from .names import ModuleNames
from .one_op import NEEDS_VALUES
from .optimisers import optimisers_of
from .paths import same_paths
from .recording import Recorder


def capture(
    model: Any,
    inputs: Any,
    loss: Callable[[Any], Any] | None,
    backward: bool,
    optimizer: Any,
    autocast: str | None,
    math: str,
) -> Draft:
    module = model if isinstance(model, torch.nn.Module) else None
    tracer = _Tracer(module, math)
    updates = optimisers_of(optimizer, tracer.parameters)
    with ExitStack() as stack, _at_users_line():
        for hook in tracer.names.hooks():
            stack.callback(hook.remove)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(backward))
        for context in (same_paths(), _tracing(), tracer.recorder, FunctionalTensorMode()):
            stack.enter_context(context)
        args, kwargs = tracer.arguments(inputs)
        stack.enter_context(tracer.state())
        dtype = getattr(torch, autocast or "bfloat16")
        with torch.autocast("cpu", dtype, enabled=autocast is not None):
            output = model(*args, **kwargs)
            tracer.outside = "loss"
            total = _loss(output, loss) if backward or loss else None
        gradients = tracer.gradients(total) if backward else {}
        draft, tensors = tracer.recorder.draft, _tensors(output)
        named = {f"output{number}": tensor for number, tensor in enumerate(tensors)}
        named = {"loss": total} if backward else named | ({} if total is None else {"loss": total})
        draft.outputs = {name: tracer.value(tensor).name for name, tensor in named.items()}
        changed = tracer.changed()
    draft.outputs |= changed
    finish_step(draft, gradients, updates, list(changed))
    kinds = {update.label for update in updates.values() if update}
    work = (
        f"training step with {', '.join(sorted(kinds)) or 'no optimiser'}"
        if backward
        else "one call"
    )
    draft.about = ", ".join(filter(None, (autocast and f"{autocast} autocast", work)))
    return draft


class _Tracer:
    def __init__(self, module: Any, math: str) -> None:
        self.module, self.names = module, ModuleNames(module)
        self.recorder = Recorder(math, itertools.count(1).__next__, self._where)
        self.parameters = dict(module.named_parameters()) if module is not None else {}
        self.given: dict[str, Any] = {}  # the stand-in for each input of the network
        self.phase, self.outside = "forward", ""

    def _where(self) -> tuple[str, str]:
        node = torch._C._current_autograd_node()
        inside = self.names.current or (self.names.made(node) if node else "")
        return inside or self.outside, self.phase

    def _stand_in(self, name: str, tensor: Any) -> Any:
        self.given[name] = FunctionalTensor.to_functional(
            self._bare(self.recorder.input, name, tensor)
        )
        return self.given[name].requires_grad_(tensor.requires_grad)

    def _bare(self, call: Callable[..., Any], *args: Any) -> Any:
        with disable_functional_mode():
            return call(*args)

    def arguments(self, inputs: Any) -> tuple[Any, Any]:
        """With stand-ins for the tensors. Those within a list or a dict are numbered."""
        if isinstance(inputs, torch.Tensor):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list | Mapping):
            raise ArgumentError(
                f"inputs is {shown(inputs)}, but must be a tensor, a tuple or a dict"
            )
        if isinstance(inputs, Mapping):
            return (), {name: self._argument(name, value) for name, value in inputs.items()}
        return [self._argument(f"input{n}", value) for n, value in enumerate(inputs)], {}

    def _argument(self, name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            raise ArgumentError(f"{name} is a NumPy array; give torch.from_numpy({name})")
        if isinstance(value, torch.Tensor):
            return self._stand_in(name, value)
        numbers = itertools.count()
        return tree_map_only(
            torch.Tensor, lambda t: self._stand_in(f"{name}.{next(numbers)}", t), value
        )

    @contextmanager
    def state(self) -> Iterator[None]:
        """Stand-ins in the model, and afterwards all that it had, whatever the call has set."""
        modules = dict(self.module.named_modules()) if self.module is not None else {}
        # A module's attributes, and the dicts among them: its parameters, buffers and hooks.
        owned = [own for m in modules.values() for own in (vars(m), *vars(m).values())]
        kept = [(own, own.copy()) for own in owned if type(own) in (dict, OrderedDict)]
        stand_ins: dict[int, Any] = {}
        try:
            for prefix, module in modules.items():
                self._stand_in_for(module, f"{prefix}." if prefix else "", stand_ins)
            yield
        finally:
            for own, old in kept:
                own.clear()
                own.update(old)

    def _stand_in_for(self, module: Any, prefix: str, stand_ins: dict[int, Any]) -> None:
        for own in (module._parameters, module._buffers):
            for key, tensor in own.items():
                if tensor is None:
                    continue
                if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
                    raise ArgumentError(
                        f"{prefix}{key} is lazy and has no shape; call the model once"
                    )
                if id(tensor) not in stand_ins and key in module._non_persistent_buffers_set:
                    stand_ins[id(tensor)] = FunctionalTensor.to_functional(
                        self._bare(self.recorder.constant, tensor)
                    )
                elif id(tensor) not in stand_ins:
                    stand_ins[id(tensor)] = self._stand_in(prefix + key, tensor)
                own[key] = stand_ins[id(tensor)]

    def value(self, tensor: Any) -> Any:
        fake = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
        return self.recorder.value(self._bare(self.recorder.own, fake))

    def gradients(self, loss: Any) -> dict[str, Any]:
        wanted = {
            name: tensor
            for name, tensor in self.given.items()
            if tensor.requires_grad and tensor.is_leaf
        }
        nodes = _autograd_nodes(loss)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        foreign = sum(not isinstance(leaf, FunctionalTensor) for leaf in leaves)
        if not wanted or not loss.requires_grad:
            raise ArgumentError(
                "the loss depends on no parameter of the model and on no input that requires a "
                "gradient; give the module itself as the model, or backward=False"
            )
        if foreign:
            warnings.warn(
                f"{foreign} tensors that require gradients are neither inputs nor the model's "
                "parameters, and are taken as constants",
                stacklevel=2,
            )
        self.phase = "backward"
        if not foreign and any("CheckpointFunction" in node.name() for node in nodes):
            loss.backward()  # reentrant checkpoints work with nothing else
            found = [tensor.grad for tensor in wanted.values()]
        else:
            found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
        return {name: self.value(g) for name, g in zip(wanted, found, strict=True) if g is not None}

    def changed(self) -> dict[str, str]:
        """The inputs that the call wrote to, and the buffers that it assigned anew."""
        state = dict(self.module.named_buffers()) if self.module is not None else {}
        values = {name: self.value(state.get(name, t)).name for name, t in self.given.items()}
        return {name: value for name, value in values.items() if value != name}


def _autograd_nodes(loss: Any) -> set[Any]:
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += (source for source, _ in node.next_functions)
    return nodes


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
def _tracing() -> Iterator[None]:
    """As in torch.export: libraries see this flag, and leave out their checks of values."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextmanager
def _at_users_line() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except RuntimeError as error:
        if not isinstance(error, NEEDS_VALUES) and not re.search(
            r"\.(numpy|tolist)\(\)", str(error)
        ):
            raise
        ours = str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(ours)]
        line = (theirs or frames)[-1]
        raise ArgumentError(
            f"{line.filename}, line {line.lineno}: `{line.line}` makes a branch or a shape depend "
            "on a tensor's values, which a captured step does not have; use torch.where or a "
            "mask, or time a real run with offload(step=True)"
        ) from None
