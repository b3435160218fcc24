"""`load_network`, and the same network at another batch or type."""

from functools import partial
from pathlib import Path
from typing import Any

from npusim import ops
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike, as_path
from npusim.isa.dtypes import FLOATS, canonical
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec, ceil_div, logical_shape
from npusim.ops.arguments import flag
from npusim.ops.graph.alone import heavy_ops_alone
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import Layer, Network, network_of
from npusim.ops.graph.saving import load
from npusim.ops.graph.training import optimiser_named
from npusim.ops.op import Op, input_names

from .builtin import BUILT_IN, built_in
from .model import Model, training_step
from .onnx.reading import read_onnx
from .table import read_table


def load_network(
    source: PathLike,
    batch: int | None = None,
    dtype: object = None,
    *,
    forward: bool = False,
    input_grad: bool = True,
    fractal: bool = False,
    step: bool = False,
    optimizer: str | None = "sgd",
    fuse: bool = False,
) -> Network:
    """A built-in network, an ONNX file, a layer table or a saved network.

    With `step`, it is a whole training step in mixed precision, and `fuse` joins its vector ops.
    Without, it is the backward of its convolutions, max pools and matmuls, each timed alone. Then
    `forward` puts their forward pass in front, and `input_grad=False` leaves out the first dx.

    `batch` and `dtype` replace the file's own; without either, they are 1 and float16. `fractal`
    keeps tensors in fractal layouts between layers.
    """
    batch = None if batch is None else whole("batch", batch, 1)
    dtype = None if dtype is None else canonical(dtype, "dtype", FLOATS)
    step, fuse, update = flag("step", step), flag("fuse", fuse), optimiser_named(optimizer)
    if hasattr(source, "state_dict"):
        raise ArgumentError("source is a PyTorch module; use npusim.pytorch.capture(model, inputs)")
    if isinstance(source, Program | Op):
        raise ArgumentError(
            f"a {type(source).__name__} is not a network; call npusim.run on it for each chip, or "
            "put ops in a Network([(name, op, specs)])"
        )
    path = as_path(source)
    if path.suffix.lower() == ".json":
        fixed = {"batch": batch, "dtype": dtype, "forward": forward, "input_grad": not input_grad}
        return _saved(path, fractal, fuse, fixed | {"step": step, "optimizer": optimizer != "sgd"})
    if not step and (fuse or optimizer != "sgd"):
        raise ArgumentError(f"{'fuse' if fuse else 'optimizer'} needs a step: step=True, or --step")
    if step and (forward or not input_grad):
        option = "forward" if forward else "input_grad"
        raise ArgumentError(f"{option} is only for a network without a step; leave it out")
    if isinstance(source, str) and source.lower() in BUILT_IN:
        source = name = source.lower()
        model = built_in(BUILT_IN[name], batch, dtype, step=step)
    elif path.suffix or path.parent != Path() or (len(path.name) < 256 and path.exists()):
        read: Any = partial(read_onnx, step=step) if path.suffix.lower() == ".onnx" else read_table
        model, name, source = read(path, batch, dtype), path.stem, path.absolute()
    else:
        raise unknown("network", source, [*BUILT_IN, "or the path of a .csv, .onnx or .json file"])
    if step:
        network = network_of(training_step(model, update), name, fractal, fuse)
    else:
        network = network_of(_alone(model, name, forward, input_grad), name, fractal)
        vars(network)["_advice"] = "--step (step=True) simulates the whole training step"
    options: dict[str, Any] = {"forward": forward, "input_grad": input_grad, "fractal": fractal}
    options |= {"step": step, "optimizer": optimizer, "fuse": fuse}
    vars(network)["_reload"] = partial(load_network, source, batch=batch, dtype=dtype, **options)
    return network


def _saved(path: Path, fractal: bool, fuse: bool, fixed: dict[str, Any]) -> Network:
    draft, name, was_fractal, was_fused = load(path)
    fixed["step"] = fixed["step"] and not any(node.phase == "backward" for node in draft.nodes)
    for option in (option for option, given in fixed.items() if given):
        raise ArgumentError(
            f"{option} cannot change a saved network, which has its ops and shapes; leave it out, "
            "or save another"
        )
    return network_of(draft, name, fractal or was_fractal, fuse or was_fused)


def _alone(model: Model, name: str, forward: bool, input_grad: bool) -> Draft:
    draft = heavy_ops_alone(
        model.draft, name, forward, model.fixed | (set() if input_grad else {0})
    )
    draft.skipped = model.light + model.draft.skipped
    passes = "forward and backward" if forward else "backward"
    draft.about = ", ".join(filter(None, (model.about, f"{passes} of its heavy ops, each alone")))
    return draft


def varied(network: Network, batch: object = None, dtype: object = None) -> Network:
    changes = {
        name: value for name, value in (("batch", batch), ("dtype", dtype)) if value is not None
    }
    if not changes:
        return network
    if network._reload:
        return network._reload(**changes)
    if network._edges:
        raise ArgumentError(
            f"the {' and '.join(changes)} of a captured or saved network cannot change; capture "
            "one for each"
        )
    size = None if batch is None else whole("batch", batch, 1)
    name = None if dtype is None else canonical(dtype)
    layers = [_varied_layer(layer, size, name) for layer in network.layers]
    return Network(layers, network.name, fractal=network.fractal, skipped=network.skipped)


def _varied_layer(layer: Layer, batch: int | None, dtype: str | None) -> Layer:
    specs: list[TensorSpec] = []
    if batch and not {"x", "dy"} & set(layer.op.inputs):
        raise ArgumentError(
            f"cannot tell the batch axis of layer {shown(layer.name)}; make a Network for each "
            "batch"
        )
    for name, spec in zip(input_names(layer.op, len(layer.specs)), layer.specs, strict=True):
        shape = list(spec.shape)
        if batch and name != "w" and len(shape) > 2:
            shape[1 if isinstance(layer.op, ops.ConvTbcBackward) else 0] = batch
        if name == "mask" and len(shape) == 7:
            shape[1], shape[-1] = ceil_div(logical_shape(specs[0])[1], specs[0].c0), specs[0].c0
        specs.append(TensorSpec(shape, dtype or spec.dtype, spec.format, groups=spec.groups))
    return layer._replace(specs=tuple(specs))
