"""A language model as a Network, and the same again with other settings."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from npusim.base import limits
from npusim.base.errors import ArgumentError, shown, whole
from npusim.base.files import PathLike, as_path
from npusim.isa.dtypes import WIDE_FLOATS, canonical
from npusim.ops.graph.network import Network, network_of
from npusim.ops.graph.recipe import Recipe
from npusim.ops.graph.saving import read_json
from npusim.ops.graph.training import optimiser_named
from npusim.ops.operators.arguments import number
from npusim.ops.operators.quantised_linear import quant_named

from .built_in import CONFIGS
from .config import Shape, is_config, read_config
from .layout import Layout
from .model import inference_pass, training_step
from .splitting import tensor_splits

_USUAL_SEQ = 4096
_CONFIG = "config.json"
_HUB_NAME = r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)*"  # as Qwen/Qwen2.5-7B, but no file's suffix


class Source(NamedTuple):
    name: str
    shape: Shape
    trains: bool
    optimizer: str | None
    math: str


def read_model(
    source: PathLike, read: Callable[[Path], Any] = read_json
) -> tuple[str, Shape] | None:
    """The name and shape of a built-in, of a config or of the one in a folder, if it is one."""
    if isinstance(source, str) and source.lower() in CONFIGS:
        return source.lower(), read_config(CONFIGS[source.lower()])
    path = as_path(source)
    is_hub_like = isinstance(source, str) and re.fullmatch(_HUB_NAME, source)
    if is_hub_like and not os.path.exists(path):
        raise ArgumentError(
            f"there is no file or folder {shown(source)}. If that is a model on Hugging Face, "
            "download its config.json and give that path; npusim downloads nothing"
        )
    path = path / _CONFIG if os.path.isdir(path) else path
    if path.suffix.lower() != ".json" or not is_config(tree := read(path)):
        return None
    try:
        return path.absolute().parent.name if path.name == _CONFIG else path.stem, read_config(tree)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None


def model_dtype(dtype: object) -> str:
    try:
        return canonical(dtype, "dtype", WIDE_FLOATS)
    except ArgumentError:
        raise ArgumentError(
            f"dtype is {shown(dtype)}, but a language model's must be one of "
            + ", ".join(WIDE_FLOATS)
        ) from None


def language_network(
    source: Source, recipe: Recipe, *, chose_masters: bool = False, **given: Any
) -> Network:
    """`given` are its batch, dtype, seq and recompute, and may be its context, quant and imbalance.

    A step has master weights wherever it can. With `chose_masters`, the recipe may turn them off.
    """
    shape, optimiser, recompute = (
        source.shape,
        optimiser_named(source.optimizer),
        given["recompute"],
    )
    usual = {"batch": 1, "dtype": shape.dtype or "float16", "recompute": False}
    usual["seq"] = min(int(shape.rope.max_position_embeddings), _USUAL_SEQ)
    usual |= {"context": 0, "quant": None, "imbalance": 1.0}
    settings: dict[str, Any] = usual | {key: x for key, x in given.items() if x is not None}
    dtype = settings["dtype"] = model_dtype(settings["dtype"])
    batch, seq = (whole(key, settings[key], 1, limits.TOKENS) for key in ("batch", "seq"))
    if batch * seq > limits.TOKENS:
        raise ArgumentError(
            f"batch x seq is {batch * seq:,} tokens; the limit is {limits.TOKENS:,}. Use accumulate"
        )
    if recompute and not source.trains:
        raise ArgumentError(
            f"recompute is {shown(recompute)}, but needs a step: step=True, or --step"
        )
    can_master = source.trains and bool(optimiser) and dtype != "float32"
    if source.trains:
        wanted = recipe.master_weights or not chose_masters
        recipe = recipe._replace(master_weights=can_master and wanted)
    layout = Layout(shape, recipe, batch, seq, dtype, source.math, source.trains)
    layout = _with_options(
        layout, **{key: settings[key] for key in ("context", "quant", "imbalance")}
    )
    words = [
        f"batch {batch}",
        f"seq {seq:,}",
        *[f"context {layout.context:,}"] * bool(layout.context),
    ]
    words += [dtype, *filter(None, [layout.quant])]
    words += [f"imbalance {layout.imbalance:g}"] * (layout.imbalance != 1)
    if source.trains:
        draft = training_step(layout, settings["recompute"], optimiser)
        words.append(f"training step with {optimiser.label if optimiser else 'no optimiser'}")
        words += [
            "recomputed" + f" in {recompute} blocks a stage" * (recompute is not True)
        ] * bool(recompute)
    else:
        draft = inference_pass(layout)
        words.append("inference")
    draft.about, draft.recipe = ", ".join(words), recipe
    network = network_of(draft, source.name)
    vars(network).update(
        _reload=partial(language_network, source, chose_masters=can_master, **settings),
        _settings=settings
        | {"blocks": shape.blocks, "widest": tensor_splits(shape)[-1]}
        | {"experts": shape.experts.count if shape.experts else 1},
    )
    return network


def _with_options(layout: Layout, context: object, quant: object, imbalance: object) -> Layout:
    for name, value in (("context", context), ("quant", quant)):
        if value and layout.trains:
            raise ArgumentError(
                f"{name} is {shown(value)}, but needs inference: inference=True, or --inference"
            )
    experts = layout.shape.experts
    if not experts and imbalance != 1:
        raise ArgumentError(f"imbalance is {shown(imbalance)}, but the model has no experts")
    if experts and (rows := layout.batch * layout.seq * experts.chosen) > limits.ROUTED_ROWS:
        raise ArgumentError(
            f"batch x seq x num_experts_per_tok is {rows:,}; the limit is {limits.ROUTED_ROWS:,}. "
            "Use a smaller batch or seq"
        )
    # A token takes an expert at most once.
    most = experts.count / experts.chosen if experts else 1
    return replace(
        layout,
        context=whole("context", context, 0, limits.TOKENS),
        quant=None if quant is None else quant_named(quant),
        imbalance=float(number("imbalance", imbalance, 1, most)),
    )
