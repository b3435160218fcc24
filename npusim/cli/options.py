"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Chip = Annotated[
    str | None,
    Option("--chip", help="A preset or a chip file. Default: ascend910b2, or a program's own."),
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a chip key, such as l1.size=1MiB."),
]
Batch = Annotated[int | None, Option(help="A network's batch size. Default: the file's own, or 1.")]
Dtype = Annotated[str | None, Option(help="float16, bfloat16, float32, float8_e4m3fn or hifloat8.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Write the results into this folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
L2 = Annotated[str, Option("--l2", help="cold, or warm to start each op with its tensors in L2.")]
Forward = Annotated[bool, Option("--forward", help="Add a network's forward pass.")]
Fractal = Annotated[
    bool, Option("--fractal", help="Keep tensors in fractal layouts between layers.")
]
NoInputGrad = Annotated[
    bool, Option("--no-input-grad", help="Leave out the gradient of the first layer's input.")
]
Step = Annotated[
    bool, Option("--step", help="Time a whole training step: forward, loss, backward, optimiser.")
]
Optimizer = Annotated[str, Option(help="A step's optimiser: sgd (with momentum), adamw or none.")]
Fuse = Annotated[bool, Option("--fuse", help="Join a step's vector ops, as a graph compiler does.")]
Strict = Annotated[
    bool, Option("--strict", help="Also list what the simulator runs but the hardware would not.")
]
