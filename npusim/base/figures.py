"""Making and saving a matplotlib figure without touching pyplot's state."""

import warnings
from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure

from npusim.base.errors import ArgumentError
from npusim.base.files import PathLike, as_path, replacing
from npusim.base.text import printable


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        image = BytesIO()
        _draw(self, image)
        return image.getvalue()


def new_figure(path: PathLike | None, width: float, height: float) -> Figure:
    if path is not None and as_path(path).suffix.lower() not in (
        ".png",
        ".svg",
        ".pdf",
        ".jpg",
        ".jpeg",
    ):
        raise ArgumentError(
            f"cannot draw into {path}; the name must end in .png, .svg, .pdf or .jpg"
        )
    return _Shown(figsize=(width, height), dpi=110, layout="constrained")


def finished(figure: Figure, path: PathLike | None) -> Figure | None:
    """Save the figure, or without a path give it."""
    if path is None:
        return figure
    with replacing(path) as temporary:
        _draw(figure, temporary)
    return None


def _draw(figure: Figure, target: Path | BytesIO) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(target)


def literal(text: object, most: int = 60) -> str:
    """Users' text, kept from being read as mathtext."""
    return printable(str(text))[:most].replace("$", r"\$")
