"""The colours of pipes and kernels, the same in every view."""

from collections.abc import Iterable
from itertools import cycle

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
_PASTELS = (
    "#a6cee3",
    "#fdbf6f",
    "#b2df8a",
    "#fb9a99",
    "#cab2d6",
    "#ffed6f",
    "#8dd3c7",
    "#d9b38c",
    "#fccde5",
    "#d0d0d0",
)


def kernel_colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(_PASTELS)))
