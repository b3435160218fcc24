"""Dropout's random bit masks."""

from npusim.ops.operators.random import DropoutGenMask

from .launch import DSA
from .site import SOME, Rule, Site, by_name


def _random_bits(site: Site) -> None:
    op = DropoutGenMask((site.outputs[0].size * 8,), SOME, 0)
    if site.launch.engine == DSA or site.launch.type.lower().startswith("dsa"):
        op.launch(site.lowering, [])
    else:
        site.give(op.compute())


RULES: dict[str, Rule] = by_name(
    {"statelessdropoutgenmask dropoutgenmask dsagenbitmask dsastatelessgenbitmask": _random_bits}
)
