"""PyTorch models on the simulator: captured, or run op by op. Needs the torch extra."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from npusim.base.errors import ArgumentError, import_extra, shown
from npusim.base.files import PathLike
from npusim.isa.chip import Chip
from npusim.isa.dtypes import canonical
from npusim.ops.graph.network import Network, network_of
from npusim.ops.graph.recipe import read_parallel, read_recipe
from npusim.ops.operators.arguments import flag
from npusim.ops.operators.op import Op
from npusim.ops.operators.precision import math_type

if TYPE_CHECKING:
    from npusim.frontends.pytorch.offloading import Offload

__all__ = ["bind", "capture", "offload"]


def capture(
    model: Any,
    inputs: Any,
    *,
    loss: Callable[[Any], Any] | None = None,
    backward: bool = True,
    optimizer: Any = None,
    autocast: Any = None,
    cube_math_type: str | int = "torch_npu",
    fuse: bool = False,
    fractal: bool = False,
    accumulate: int = 1,
    clip_grad_norm: float | None = None,
    master_weights: bool = False,
    parallel: Mapping[str, Any] | None = None,
) -> Network:
    """A training step of a module or a function, as a network. It computes and changes nothing.

    `inputs` is a tensor, a tuple, or a dict of keyword arguments. `loss` maps the output to a
    scalar; the default is its `.loss`, else its sum. `optimizer` is "sgd", "adamw" or a torch.optim
    instance. `backward=False` captures just the call.

    `inputs` is one of the `accumulate` micro-batches of one replica; `parallel` takes dp, zero and
    overlap. With `master_weights`, the optimiser works on float32 copies of 16-bit parameters.
    """
    import_extra("torch", "torch")
    from npusim.frontends.pytorch import capturing

    for name, function in (("model", model), ("loss", loss or callable)):
        if not callable(function):
            raise ArgumentError(f"{name} is {shown(function)}, but must be a module or a function")
    if optimizer is not None and not flag("backward", backward):
        raise ArgumentError("an optimizer needs gradients; leave it out, or backward=False")
    dtype = None if autocast is None else canonical(autocast, "autocast", ("float16", "bfloat16"))
    math = math_type(cube_math_type)
    given = {"accumulate": accumulate, "clip_grad_norm": clip_grad_norm}
    split = read_parallel(parallel)
    recipe = read_recipe(given | {"master_weights": master_weights} | split)
    draft = capturing.capture(
        capturing.Request(
            model, inputs, loss, backward, optimizer, dtype, math, recipe, tuple(split)
        )
    )
    name = getattr(model, "__name__", type(model).__name__)
    return network_of(draft, name, flag("fractal", fractal), flag("fuse", fuse))


def offload(
    chip: PathLike | Chip = "ascend910b2",
    *,
    numbers: bool = True,
    cube_math_type: str | int = "torch_npu",
    model: Any = None,
    step: bool = False,
) -> "Offload":
    """A context in which convolution, max-pool and matmul gradients come from the simulator.

    With `step`, every op does: forward, backward and optimiser. With `numbers=False` they are only
    timed, which works on meta tensors too. `model` is the module whose names the kernels carry; by
    default it is found from the forward pass or the parameters.
    """
    import_extra("torch", "torch")
    from npusim.frontends.pytorch.offloading import Offload

    return Offload(chip, numbers, cube_math_type, model, flag("step", step))


def bind(torch_op: Any, op: Op | Callable[..., Op] | None) -> None:
    """From now on, `capture` and `offload(step=True)` run `op` in the place of `torch_op`.

    That is a torch.library op, or a function of torch's, whose backward is the op's `gradient`.
    `op` takes the call's tensors. If the call sets other arguments, give a function that makes the
    op from them. None takes the binding away.
    """
    import_extra("torch", "torch")
    from npusim.frontends.pytorch import binding

    binding.bind(torch_op, op)
