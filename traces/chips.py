"""Chips in words: one that was changed is named by what differs."""

from collections.abc import Sequence
from typing import Any

from npusim.isa.chip import Chip, parameters
from npusim.isa.chipfile import PRESETS, load_chip


def value_text(key: str, value: Any) -> str:
    """As a chip file or `--set` takes it."""
    if isinstance(value, tuple):
        return "+".join(map(str, value)) or "none"
    if key.endswith("bandwidth"):
        return f"{value / 1e9:.10g}GB/s"
    if key.endswith("size") and isinstance(value, int) and value:
        power = max(power for power in range(4) if not value % 1024**power)
        return f"{value // 1024**power}{('B', 'KiB', 'MiB', 'GiB')[power]}"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def differing_keys(chips: Sequence[Chip]) -> list[str]:
    first, *others = values = list(map(parameters, chips))
    keys = dict.fromkeys(key for own in values for key in own)  # a user's key may be set on one
    return [key for key in keys if any(own.get(key) != first.get(key) for own in others)]


def chip_label(chip: Chip, beside: Sequence[Chip] = ()) -> str:
    """With its changes to the preset of its name; or, lacking one, to its namesakes `beside` it."""
    namesakes = [other for other in beside if other.name == chip.name]
    keys = differing_keys([chip, *([load_chip(chip.name)] if chip.name in PRESETS else namesakes)])
    changes = ", ".join(f"{key}={value_text(key, chip[key])}" for key in keys)
    return f"{chip.name} with {changes}" if changes else chip.name
