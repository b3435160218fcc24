"""The colours of pipes and kernels, the same in every view."""

from collections.abc import Iterable
from colorsys import hls_to_rgb
from zlib import crc32

# In the order in which data flows through a core.
PIPE_COLOURS = {
    "scalar": "#8c8c8c",
    "mte2": "#0072b2",
    "mte1": "#56b4e9",
    "cube": "#d55e00",
    "fixpipe": "#cc79a7",
    "vector": "#009e73",
    "mte3": "#e69f00",
}
PHASE_COLOURS = {"forward": "#cfe3f5", "backward": "#f8dcc0", "optimizer": "#d5ecd0"}
TIME_COLOURS = {"compute": "#7fa8d1", "communication": "#c8402f", "idle": "#d9d9d9"}
MEMORY_COLOURS = {
    "weight": "#0072b2",
    "gradient": "#e69f00",
    "optimizer": "#009e73",
    "activation": "#cc79a7",
    "workspace": "#8c8c8c",
    "input": "#56b4e9",
    "cache": "#d55e00",
}
# The kernels that most steps have, by the end of their names, in colours that are far apart.
_COMMON = {
    "TransData": "#bdbdbd",
    "BackpropInput": "#fdbf6f",
    "BackpropFilter": "#fb9a99",
    "Conv2D": "#a6cee3",
    "Conv3D": "#a6cee3",
    "BatchMatMul": "#8dd3c7",
    "MatMul": "#b2df8a",
    "Cast": "#ffed6f",
    "MemSet": "#cab2d6",
}


def kernel_colours(names: Iterable[str]) -> dict[str, str]:
    return {name: _colour(name) for name in dict.fromkeys(names)}


def _colour(name: str) -> str:
    """It depends on the name alone."""
    for ending, colour in _COMMON.items():
        if name.endswith(ending):
            return colour
    number = crc32(ascii(name).encode())
    rgb = hls_to_rgb(number % 360 / 360, 0.62 + (number >> 16) % 4 * 0.07, 0.6)
    return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
