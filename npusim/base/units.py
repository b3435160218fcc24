"""Sizes and bandwidths as people write them."""

import re

from pydantic import ByteSize, TypeAdapter

# ByteSize knows the units. It is not shown the number, as it reads 1,5MB as 1 and 1e-2GB as 1 EB.
_UNIT = TypeAdapter(ByteSize)
_MOST_DIGITS = 64  # so that it stays a finite float
_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d+)?|\.\d+)(?:e[+-]?\d\d?)?"


def bytes_in(text: str, per: str = "") -> int:
    """Of 512KiB or a plain number; with `per="/s"`, of 1.6TB/s. Anything else is a ValueError."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:((?:[kmgt]i?)?b){per})?", text.strip().lower())
    if not match or len(match[1]) > _MOST_DIGITS:
        example = "1.6TB/s" if per else "512KiB"
        raise ValueError(f"must be a number with a unit, such as {example}")
    if unit := re.search(r"[KMGT]i?b", text):
        advice = f"write {unit[0][:-1]}B, and divide a number of bits by 8"
        raise ValueError(f"{unit[0]} can mean bits or bytes; {advice}")
    return round(float(match[1]) * _UNIT.validate_python(f"1{match[2] or 'b'}"))


def size_text(nbytes: float) -> str:
    from humanize import naturalsize

    return naturalsize(nbytes, binary=True, format="%.4g")
