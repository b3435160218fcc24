"""`load_network`, and the same network at another batch or type."""

from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

from npusim import ops
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike, as_path
from npusim.isa.dtypes import FLOATS, canonical
from npusim.isa.program import Program
from npusim.isa.spec import TensorSpec, ceil_div, logical_shape
from npusim.ops.graph.alone import heavy_ops_alone
from npusim.ops.graph.draft import Draft
from npusim.ops.graph.network import Layer, Network, changed, network_of, with_options
from npusim.ops.graph.recipe import MODEL_KEYS, Recipe, read_parallel, read_recipe
from npusim.ops.graph.saving import load, read_json
from npusim.ops.graph.training import optimiser_named
from npusim.ops.operators import branches, formats, interpolation  # noqa: F401  # for saved files
from npusim.ops.operators.arguments import flag
from npusim.ops.operators.op import Op, input_names
from npusim.ops.operators.precision import math_type

from .builtin import BUILT_IN, built_in
from .language.built_in import CONFIGS
from .language.config import Shape
from .language.loading import Source, language_network, read_model
from .model import Mode, Model, inference_pass, set_math_type, training_step
from .onnx.axes import GivenSizes
from .onnx.reading import read_onnx
from .table import read_table

NAMES = (*BUILT_IN, *CONFIGS)
LANGUAGE_KEYS = {"seq": None, "recompute": False, "context": 0, "quant": None, "imbalance": 1}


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
    inference: bool = False,
    sizes: GivenSizes | None = None,
    cube_math_type: str | int = "torch_npu",
    accumulate: int | EllipsisType = ...,
    clip_grad_norm: float | None | EllipsisType = ...,
    master_weights: bool | EllipsisType = ...,
    parallel: Mapping[str, Any] | None = None,
    seq: int | None = None,
    recompute: bool | int = False,
    context: int = 0,
    quant: str | None = None,
    imbalance: float = 1.0,
) -> Network:
    """A built-in network, a Hugging Face config, an ONNX file, a layer table or a saved network.

    With `step`, it is a whole training step in mixed precision. With `inference`, it is the forward
    pass alone, in evaluation mode. `fuse` joins the vector ops of either. With neither, it is the
    backward of its convolutions, max pools and matmuls, each timed alone. Then `forward` puts
    their forward pass in front, and `input_grad=False` leaves out the first dx.

    `batch` and `dtype` replace the file's own; without either, they are 1 and float16. `sizes` sets
    an ONNX file's named axes, or the whole shape of an input. `fractal` keeps tensors in fractal
    layouts between layers. `cube_math_type` is that of every op on the cube; a saved network
    keeps its own.

    `batch` is one of the `accumulate` micro-batches of one replica. `parallel` splits the step over
    chips. What is left out of the recipe is as a saved network has it; or else one micro-batch on
    one chip, with no clipping.

    The keywords from `seq` on are a language model's. For inference, `context` tokens are in its
    cache already, and `quant` says how its blocks' Linears are quantised. Experts are timed with
    even loads, or with `imbalance` times the mean for the busiest.
    """
    optimiser_named(optimizer)
    options = _Options(
        forward=forward,
        input_grad=input_grad,
        fractal=fractal,
        step=flag("step", step),
        optimizer=optimizer,
        fuse=flag("fuse", fuse),
        inference=flag("inference", inference),
        sizes=_checked_sizes(sizes),
        cube_math_type=math_type(cube_math_type),
        language={"seq": seq, "recompute": recompute, "context": context, "quant": quant}
        | {"imbalance": imbalance},
    )
    keywords = {
        "accumulate": accumulate,
        "clip_grad_norm": clip_grad_norm,
        "master_weights": master_weights,
    }
    given = {key: x for key, x in keywords.items() if x is not ...} | read_parallel(parallel)
    recipe = read_recipe(given)
    if step and inference:
        raise ArgumentError("step and inference are both set, but a network is one or the other")
    if hasattr(source, "state_dict"):
        raise ArgumentError("source is a PyTorch module; use npusim.pytorch.capture(model, inputs)")
    if isinstance(source, Program | Op):
        raise ArgumentError(
            f"a {type(source).__name__} is not a network; call npusim.run on it for each chip, or "
            "put ops in a Network([(name, op, specs)])"
        )
    built = source.lower() if isinstance(source, str) else ""
    read = cache(read_json)  # only its content tells a config from a saved network
    if built not in BUILT_IN and (model := read_model(source, read)):
        return _language(*model, options, recipe, batch, dtype)
    path = as_path(source)
    if path.suffix.lower() == ".json":
        changes = {key: getattr(recipe, key) for key in given}
        return _saved(path, read(path), options, changes, batch, dtype)
    is_path = path.suffix or path.parent != Path() or (len(path.name) < 256 and path.exists())
    if built not in BUILT_IN and not is_path:
        raise unknown("network", source, [*NAMES, "or the path of a .csv, .onnx or .json file"])
    for key in options.for_language:
        raise ArgumentError(
            f"{key} is for a language model, but {shown(str(source))} is none: give a config.json, "
            f"its folder or one of {', '.join(CONFIGS)}; or leave {key} out"
        )
    _require_consistent(options)
    if sizes and path.suffix.lower() != ".onnx":
        raise ArgumentError("sizes sets the named axes of an ONNX file; leave it out")
    return _load(built if built in BUILT_IN else path, options, recipe, batch, dtype)


class _Options(NamedTuple):
    """The keywords of `load_network`."""

    forward: bool
    input_grad: bool
    fractal: bool
    step: bool
    optimizer: str | None
    fuse: bool
    inference: bool
    sizes: GivenSizes
    cube_math_type: str
    language: Mapping[str, Any]

    @property
    def mode(self) -> Mode:
        return "step" if self.step else "inference" if self.inference else "alone"

    @property
    def for_language(self) -> list[str]:
        """Those that were given, of the keywords that only a language model takes."""
        return [key for key, value in self.language.items() if value != LANGUAGE_KEYS[key]]


def _checked_sizes(sizes: object) -> GivenSizes:
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping) or not all(isinstance(key, str) for key in sizes):
        raise ArgumentError(
            f"sizes is {shown(sizes)}, but must be a dict such as {{'sequence_length': 128}}"
        )
    return {
        key: tuple(whole(f"a size in sizes[{shown(key)}]", n) for n in size)
        if isinstance(size, tuple | list)
        else whole(f"sizes[{shown(key)}]", size)
        for key, size in sizes.items()
    }


def _require_consistent(options: _Options) -> None:
    if options.optimizer != "sgd" and not options.step:
        raise ArgumentError("optimizer needs a step: step=True, or --step")
    if options.fuse and options.mode == "alone":
        raise ArgumentError("fuse needs a step or inference: step=True (--step), or inference=True")
    if options.mode != "alone" and (options.forward or not options.input_grad):
        option = "forward" if options.forward else "input_grad"
        raise ArgumentError(
            f"{option} is only for a network without a step or inference; leave it out"
        )


def _language(
    name: str, shape: Shape, options: _Options, recipe: Recipe, batch: Any, dtype: Any
) -> Network:
    if options.mode == "alone":
        raise ArgumentError(
            f"{shown(name)} is a language model, which needs step=True (--step) or inference=True "
            "(--inference)"
        )
    _require_consistent(options)
    if options.sizes:
        raise ArgumentError("sizes sets the named axes of an ONNX file; give seq and batch")
    source = Source(name, shape, options.step, options.optimizer, options.cube_math_type)
    settings = {"batch": batch, "dtype": dtype, **options.language}
    return with_options(language_network(source, recipe, **settings), options.fractal, options.fuse)


def _load(
    source: str | Path,
    options: _Options,
    recipe: Recipe,
    batch: Any,
    dtype: Any,
    reloading: bool = False,
) -> Network:
    """`source` is a built-in's name or a path. On `reloading`, `batch` replaces that of `sizes`."""
    batch = None if batch is None else whole("batch", batch, 1)
    dtype = None if dtype is None else canonical(dtype, "dtype", FLOATS)
    if isinstance(source, str):
        model = built_in(BUILT_IN[source], batch, dtype, mode=options.mode)
    elif source.suffix.lower() == ".onnx":
        model = read_onnx(source, batch, dtype, options.mode, options.sizes, reloading)
    else:
        model = read_table(source, batch, dtype)
    name = source if isinstance(source, str) else source.stem
    set_math_type(model.draft, options.cube_math_type)
    if options.step:
        draft = training_step(model, optimiser_named(options.optimizer))
    elif options.inference:
        draft = inference_pass(model)
    else:
        draft = _alone(model, name, options.forward, options.input_grad)
    draft.recipe = recipe
    network = network_of(draft, name, options.fractal, options.fuse)
    if options.mode == "alone":
        vars(network)["_advice"] = "--step (step=True) simulates the whole training step"
    source = source if isinstance(source, str) else source.absolute()
    reload = partial(_load, source, options, batch=batch, dtype=dtype, reloading=True)
    settings = {"batch": model.batch if model.tells_batch else batch or 1, "dtype": dtype}
    vars(network).update(_reload=reload, _settings=settings)
    return network


def _saved(
    path: Path,
    tree: Any,
    options: _Options,
    recipe: Mapping[str, Any],
    batch: object,
    dtype: object,
) -> Network:
    """`recipe` has the keys that were given, as a usual value such as dp=1 is a change too."""
    draft, name, was_fractal, was_fused = load(path, tree)
    trains = any(node.phase == "backward" for node in draft.nodes)
    changes = {
        "batch": batch is not None,
        "dtype": dtype is not None,
        "forward": options.forward,
        "input_grad": not options.input_grad,
        "step": options.step and not trains,
        "optimizer": options.optimizer != "sgd",
        "inference": options.inference and (trains or not draft.edges),
        "sizes": options.sizes,
        "cube_math_type": options.cube_math_type != "torch_npu",
        **dict.fromkeys(options.for_language, True),
    }
    for option in (option for option, given in changes.items() if given):
        raise ArgumentError(
            f"{option} cannot change a saved network, which has its ops and shapes; leave it out, "
            "or save another"
        )
    other = {key: value for key, value in recipe.items() if value != getattr(draft.recipe, key)}
    for key in (key for key in other if key in MODEL_KEYS and draft.anatomy.chunks):
        raise ArgumentError(
            f"{key} is {shown(other[key])}, but the saved network is laid out for "
            f"{key}={getattr(draft.recipe, key)}; leave it out, or load the model's config.json"
        )
    network = network_of(draft, name, options.fractal or was_fractal, options.fuse or was_fused)
    return changed(network, other)


def _alone(model: Model, name: str, forward: bool, input_grad: bool) -> Draft:
    draft = heavy_ops_alone(
        model.draft, name, forward, model.fixed | (set() if input_grad else {0})
    )
    draft.skipped = model.light + model.draft.skipped
    passes = "forward and backward" if forward else "backward"
    draft.about = ", ".join(filter(None, (model.about, f"{passes} of its heavy ops, each alone")))
    return draft


def varied(network: Network, changes: Mapping[str, Any]) -> Network:
    """With other values for keywords of `load_network`, or for keys of `parallel`."""
    if network._reload or network._edges or not changes.keys() <= {"batch", "dtype"}:
        return changed(network, changes)
    if not changes:
        return network
    batch, dtype = changes.get("batch"), changes.get("dtype")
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
