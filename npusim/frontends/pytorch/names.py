"""Which module an autograd node belongs to."""

import gc
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch


class ModuleNames:
    """Follows the forward pass if it runs in the context, and else the node's parameters."""

    def __init__(self, model: Any) -> None:
        self._modules: dict[Any, str] = {}
        self._parameters: dict[int, str] = {}
        self._aliases: dict[Any, list[str]] = {}
        self._stack: list[tuple[Any, str]] = []
        # Autograd numbers its nodes as it makes them: from each number on, whose they are.
        self._numbers: list[int] = []
        self._names: list[str] = []
        if model is not None:
            self._learn(model)

    def hooks(self) -> list[Any]:
        modules = torch.nn.modules.module
        return [
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
        ]

    def _learn(self, root: Any) -> None:
        for name, module in root.named_modules(remove_duplicate=False):
            self._modules.setdefault(module, name or type(module).__name__)
            self._aliases.setdefault(module, []).append(name)
            for parameter in module.parameters(recurse=False):
                self._parameters.setdefault(id(parameter), self._modules[module])

    def _enter(self, module: Any, _: Any) -> None:
        if module not in self._modules and not self._stack:
            self._learn(module)
        self._stack.append((module, self._name(module)))
        self._mark()

    def _name(self, module: Any) -> str:
        """One that blocks share, or that is no part of the model, is named within its caller."""
        inside = f"{self.current}."
        if module in self._modules:
            own = (name for name in self._aliases[module] if name.startswith(inside))
            return next(own, self._modules[module])
        children = self._stack[-1][0].named_children()
        name = next((n for n, m in children if m is module), type(module).__name__)
        return self.current if inside.endswith(f".{name}.") else inside + name

    def _leave(self, *_: Any) -> None:
        del self._stack[-1:]
        self._mark()

    def _mark(self) -> None:
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._names.append(self.current)

    @property
    def current(self) -> str:
        """The module whose forward is running, if any is."""
        return self._stack[-1][1] if self._stack else ""

    def made(self, node: Any) -> str:
        """The module in whose forward an autograd node was made, if that was seen."""
        index = bisect_right(self._numbers, node._sequence_nr())
        return self._names[index - 1] if index else ""

    def of(self, node: Any, tensors: Sequence[Any] = ()) -> str:
        """A compiled graph is one node, so there the op's own `tensors` must tell."""
        compiled = node.name().startswith("CompiledFunction")
        if not compiled and (name := self.current or self.made(node)):
            return name
        parameter = _compiled_weight(node, tensors) if compiled else _weight_of(node)
        if parameter is not None and id(parameter) not in self._parameters:
            self._search(parameter)
        if "MaxPool" in node.name():
            pools = [n for m, n in self._modules.items() if isinstance(m, torch.nn.MaxPool2d)]
            if len(pools) == 1:
                return pools[0]
        return self._parameters.get(id(parameter), str(node.name()))

    @cached_property
    def _roots(self) -> list[Any]:
        """The live modules that are part of no other, the largest first."""
        live = [
            x
            for x in gc.get_objects()
            if issubclass(type(x), torch.nn.Module) and "_modules" in vars(x)
        ]
        children = {id(child) for module in live for child in module.children()}
        roots = [module for module in live if id(module) not in children]
        return sorted(roots, key=lambda root: -sum(1 for _ in root.modules()))

    def _search(self, parameter: Any) -> None:
        """A parameter does not know its module, so look for the largest live one that holds it."""
        for root in self._roots:
            if any(own is parameter for own in root.parameters()):
                self._learn(root)
                return


def _weight_of(node: Any) -> Any:
    """The leaf that feeds the node through nothing but casts and views."""
    for source, _ in node.next_functions:
        while source is not None and source.name().startswith(
            ("ToCopy", "TBack", "Transpose", "View", "Expand", "Permute")
        ):
            source = source.next_functions[0][0]
        if isinstance(getattr(source, "variable", None), torch.nn.Parameter):
            return source.variable
    return None


def _compiled_weight(node: Any, tensors: Sequence[Any]) -> Any:
    """The parameter that one of the tensors is, or else is a copy of in another layout or type."""
    leaves = [getattr(source, "variable", None) for source, _ in node.next_functions]
    weights = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter) and leaf.ndim > 1]
    pairs = [(weight, tensor) for weight in weights for tensor in tensors if not tensor.is_meta]
    same = (w for w, t in pairs if w.data_ptr() == t.data_ptr())
    equal = (w for w, t in pairs if w.shape == t.shape and torch.equal(w.to(t.dtype), t))
    return next(chain(same, equal), None)
