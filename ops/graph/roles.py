"""What each buffer of a network's program is to the user, for the account of its memory."""

from collections.abc import Mapping, Sequence

from npusim.isa.code import Kernel, Role
from npusim.isa.dtypes import FLOATS

from ..kernels.tensor import Tensor
from .anatomy import SCALES, module_of
from .draft import Draft


def roles_of(
    draft: Draft, found: Mapping[str, Tensor], kernels: Sequence[Kernel]
) -> dict[str, Role]:
    """A buffer that no node gives is the workspace of its first kernel. Later claims win."""
    roles: dict[str, Role] = {}
    for kernel in reversed(kernels):
        role = Role(_within(kernel.layer, kernel.name), "workspace", kernel.layer)
        roles |= dict.fromkeys(kernel.tensors.values(), role)
    for node in reversed(draft.nodes):
        kind = "workspace" if node.phase == "optimizer" else "activation"
        label = node.op.label + " (backward)" * (node.phase == "backward" and not node.recomputes)
        role = Role(_within(node.layer, label), kind, node.layer)
        roles |= {found[name].name: role for name in node.writes if name in found}
    given = {name: (name, _kind(draft, name)) for name in (*draft.inputs, *draft.state)}
    claims = [
        *(
            (tensor, (f"grad.{name}", "gradient"))
            for name, tensor in draft.anatomy.gradients.items()
        ),
        *((x, (name, "gradient")) for name, x in draft.outputs.items() if name.startswith("grad.")),
        *draft.roles.items(),
        *((x, given[name]) for name, x in (draft.outputs | draft.state).items() if name in given),
        *((name, ("a constant", "weight")) for name in draft.constants),
        *given.items(),
    ]
    for tensor, (name, kind) in claims:
        if tensor in found:
            roles[found[tensor].name] = Role(name, kind, _layer(name, kind))
    return roles


def _kind(draft: Draft, name: str) -> str:
    if name in draft.anatomy.caches:
        return "cache"
    if name.removesuffix(SCALES) in draft.anatomy.quantised:
        return "weight"
    if name in draft.state or name.startswith("optimizer."):
        return "optimizer"
    is_data = name in draft.anatomy.data or name.startswith("grad.")
    is_index = draft.specs[name].dtype not in FLOATS and name not in draft.outputs
    return "input" if is_data or is_index else "weight"


def _layer(name: str, kind: str) -> str:
    """Of a tensor that is named after a parameter."""
    if kind == "optimizer":
        return module_of(module_of(name.removeprefix("optimizer.")))
    is_named = kind in ("weight", "gradient") and " " not in name
    return module_of(name.removeprefix("grad.").removesuffix(SCALES)) if is_named else ""


def _within(layer: str, label: str) -> str:
    return f"{layer}: {label}" if layer else label
