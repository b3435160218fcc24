"""Making and saving a matplotlib figure without touching pyplot's state."""

import warnings

from matplotlib.figure import Figure

from npusim.base.errors import ArgumentError
from npusim.base.files import PathLike, as_path, replacing
from npusim.base.text import printable


def new_figure(path: PathLike, width: float, height: float) -> Figure:
    if as_path(path).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise ArgumentError(
            f"cannot draw into {path}; the name must end in .png, .svg, .pdf or .jpg"
        )
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(temporary)


def literal(text: object, most: int = 60) -> str:
    """Users' text, kept from being read as mathtext."""
    return printable(str(text))[:most].replace("$", r"\$")
