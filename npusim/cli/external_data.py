"""The files that hold an ONNX model's weights. They are inputs, though a run need not read them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npusim.base import limits
from npusim.base.errors import import_extra
from npusim.base.files import read_bytes, real


def external_data(workload: str) -> list[Path]:
    """Of a workload that has loaded; none if it is no ONNX file."""
    path = Path(workload)
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return []
    onnx = import_extra("onnx", "onnx")
    model = onnx.load_model_from_string(read_bytes(path, limits.ONNX_FILE_BYTES))
    locations = set(_locations(model))
    # A model behind a link may have its data beside either name.
    return [folder / name for folder in (path.parent, real(path).parent) for name in locations]


def _locations(message: Any) -> Iterator[str]:
    """Tensors also lie in attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        named = (entry.value for entry in message.external_data if entry.key == "location")
        yield from (name for name in named if isinstance(name, str) and "\0" not in name)
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)
