"""An offline page: its data as JSON, with a template, styles and scripts of `assets` around it."""

import gzip
import json
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files

from npusim.base.files import PathLike, write_text

VERSION = 3


def save_page(path: PathLike, name: str, scripts: Sequence[str], data: object) -> None:
    """From `name`.html and `name`.css, within the frame, style and helpers that pages share."""
    style = _asset("page.css") + _asset(f"{name}.css")
    script = "".join(_asset(f"{own}.js") for own in ("page", *scripts))
    page = _asset("page.html").replace("/*NAME*/", name).replace("/*BODY*/", _asset(f"{name}.html"))
    page = page.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script)
    # No "<" is left in the data, so no name can close its script element.
    write_text(path, page.replace("/*DATA*/", to_json(data).replace("<", "\\u003c")))


def save_packed_page(path: PathLike, name: str, scripts: Sequence[str], data: object) -> None:
    """One whose views are drawn from the state in its address, with the parts that such share."""
    scripts = ("address", "table", "scatter", "differences", *scripts)
    save_page(path, name, scripts, {"version": VERSION, "packed": packed(to_json(data).encode())})


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("utf-8")


def to_json(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


def packed(raw: bytes) -> str:
    """For `unpacked` in page.js."""
    return b64encode(gzip.compress(raw, 3, mtime=0)).decode()
