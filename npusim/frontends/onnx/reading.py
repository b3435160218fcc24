"""An ONNX file as a forward pass. Its weights need not be there."""

import warnings
from typing import Any

from npusim.base import limits
from npusim.base.errors import ArgumentError, import_extra, shown
from npusim.base.files import PathLike, as_path, read_bytes

from ..model import Mode, Model
from .axes import Axes, GivenSizes


def read_onnx(
    path: PathLike,
    batch: int | None,
    dtype: str | None,
    mode: Mode,
    sizes: GivenSizes,
    reloading: bool,
) -> Model:
    """On `reloading`, `batch` replaces a batch that `sizes` sets."""
    onnx, data = import_extra("onnx", "onnx"), read_bytes(path, limits.ONNX_FILE_BYTES)
    from .functions import inline_functions, separate_scopes
    from .source import Source
    from .walking import Walk

    try:
        proto: Any = onnx.load_model_from_string(data)
        if proto.functions:
            inline_functions(proto)
        if not proto.graph.node:
            raise ValueError("its graph has no nodes")
        separate_scopes(proto.graph)
        source = Source(proto, as_path(path).parent)
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}") from None
    except Exception as error:  # protobuf and onnx raise many kinds
        raise ArgumentError(
            f"{path} is not an ONNX model that can be read: {shown(str(error))}"
        ) from None
    try:
        axes = Axes(source.declared_inputs, sizes, source.batch_axes)
        if batch and axes.given_batch not in (None, batch) and not reloading:
            raise ArgumentError(f"batch is {batch}, but sizes sets the batch to {axes.given_batch}")
        batch = batch or axes.given_batch
        # An export with a fixed batch has that baked into its reshapes. To tell which of their
        # sizes it is in, the graph is read at its own batch first.
        walk = Walk(source, axes, axes.own_batch or batch or 1, dtype, mode)
        if batch and batch != walk.batch:
            walk = Walk(source, axes, batch, dtype, mode, walk)
        model = walk.finished()
    except ArgumentError as error:
        raise ArgumentError(f"{path}, {error}") from None
    for note in dict.fromkeys((*axes.notes, *walk.notes)):
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return model
