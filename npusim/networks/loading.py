"""`load_network`, and the same network at another batch or type."""

from functools import partial
from pathlib import Path

from npusim import ops
from npusim.isa.dtypes import canonical
from npusim.isa.errors import ArgumentError, shown, unknown, whole
from npusim.isa.files import PathLike, as_path
from npusim.isa.spec import TensorSpec, ceil_div, logical_shape

from .builtin import BUILT_IN, built_in
from .model import training_network
from .network import Layer, Network
from .onnx_model import read_onnx
from .table import read_table


def load_network(
    source: PathLike,
    batch: int | None = None,
    dtype: object = None,
    *,
    forward: bool = False,
    input_grad: bool = True,
    fractal: bool = False,
) -> Network:
    """The backward pass of a built-in network, an ONNX file or a layer table, last layer first.

    `batch` and `dtype` replace the file's own; without either, they are 1 and float16. `forward`
    puts the forward pass in front. `input_grad=False` leaves out the gradient of the first layer's
    input. `fractal` keeps tensors in fractal layouts between layers.
    """
    batch = None if batch is None else whole("batch", batch, 1)
    dtype = None if dtype is None else canonical(dtype)
    path = as_path(source)
    if isinstance(source, str) and source.lower() in BUILT_IN:
        source = name = source.lower()
        model = built_in(name, batch, dtype)
    elif path.suffix or path.parent != Path() or (len(path.name) < 256 and path.exists()):
        read = read_onnx if path.suffix.lower() == ".onnx" else read_table
        model, name, source = read(path, batch, dtype), path.stem, path.absolute()
    else:
        raise unknown("network", source, [*BUILT_IN, "or the path of a .csv or .onnx file"])
    network = training_network(name, model, forward, input_grad, fractal)
    options = {"forward": forward, "input_grad": input_grad, "fractal": fractal}
    vars(network)["_reload"] = partial(load_network, source, batch=batch, dtype=dtype, **options)
    return network


def varied(network: Network, batch: object = None, dtype: object = None) -> Network:
    changes = {
        name: value for name, value in (("batch", batch), ("dtype", dtype)) if value is not None
    }
    if not changes:
        return network
    if network._reload:
        return network._reload(**changes)
    size, name = (
        None if batch is None else whole("batch", batch, 1),
        None if dtype is None else canonical(dtype),
    )
    layers = [_varied_layer(layer, size, name) for layer in network.layers]
    return Network(layers, network.name, fractal=network.fractal, skipped=network.skipped)


def _varied_layer(layer: Layer, batch: int | None, dtype: str | None) -> Layer:
    specs: list[TensorSpec] = []
    if batch and not {"x", "dy"} & set(layer.op.inputs):
        raise ArgumentError(
            f"cannot tell the batch axis of layer {shown(layer.name)}; make a Network for each "
            "batch"
        )
    for name, spec in zip(layer.op.inputs, layer.specs, strict=True):
        shape = list(spec.shape)
        if batch and name != "w" and len(shape) > 2:
            shape[1 if isinstance(layer.op, ops.ConvTbcBackward) else 0] = batch
        if name == "mask" and len(shape) == 7:
            shape[1], shape[-1] = ceil_div(logical_shape(specs[0])[1], specs[0].c0), specs[0].c0
        specs.append(TensorSpec(shape, dtype or spec.dtype, spec.format, groups=spec.groups))
    return layer._replace(specs=tuple(specs))
