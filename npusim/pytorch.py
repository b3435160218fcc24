"""Running the backward pass of a PyTorch model on the simulator. Needs the torch extra."""

from typing import TYPE_CHECKING, Any

from npusim.base.errors import import_extra
from npusim.base.files import PathLike
from npusim.isa.chip import Chip

if TYPE_CHECKING:
    from npusim.frontends.pytorch.offloading import Offload

__all__ = ["offload"]


def offload(
    chip: PathLike | Chip = "ascend910b2",
    *,
    numbers: bool = True,
    cube_math_type: str | int = "keep_dtype",
    model: Any = None,
) -> "Offload":
    """A context in which convolution, max-pool and matmul gradients come from the simulator.

    With `numbers=False` they are only timed, which works on meta tensors too. `model` is the module
    whose names the kernels carry; by default it is found from the forward pass or the parameters.
    """
    import_extra("torch", "torch")
    from npusim.frontends.pytorch.offloading import Offload

    return Offload(chip, numbers, cube_math_type, model)
