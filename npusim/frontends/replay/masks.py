"""Dropout's random bit masks."""

from npusim.ops.operators.random import DropoutGenMask

from .site import SOME, Rule, Site, by_name


def _random_bits(site: Site) -> None:
    site.notes.append("on the vector cores, whatever ran it")
    site.give(DropoutGenMask((site.outputs[0].size * 8,), SOME, 0).compute())


RULES: dict[str, Rule] = by_name(
    {"statelessdropoutgenmask dropoutgenmask dsagenbitmask dsastatelessgenbitmask": _random_bits}
)
