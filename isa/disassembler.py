"""Programs as assembly text. docs/instructions.md describes the format."""

import json
from collections.abc import Iterator, Mapping

from npusim.base import limits
from npusim.base.errors import ArgumentError

from .chip import Chip, parameters
from .chipfile import PRESETS, load_chip
from .code import Kernel, Listing
from .instructions import Instruction
from .links import Transfer, transfer_of
from .memory import Address
from .operands import text_defaults
from .spec import BLOCK, TensorSpec

VERSION = 1


def instruction_text(instruction: Instruction, tensors: Mapping[str, str]) -> str:
    words = [instruction.mnemonic]
    for name, default in text_defaults(instruction.mnemonic):
        value = getattr(instruction, name)
        if type(value) is Address:
            words.append(f"{name}={tensors.get(value.space, value.space)}[{value.offset}]")
        elif value != default:
            words.append(f"{name}={value}".lower())
    return " ".join(words)


def program_lines(program: Listing) -> Iterator[str]:
    steps = sum(
        max(kernel.code.tiles, kernel.code.mmads) * kernel.cores for kernel in program.kernels
    )
    if steps * 128 > limits.PROGRAM_FILE_BYTES:  # no step takes fewer characters
        raise ArgumentError(
            f"the program's {steps:,} tile steps are more than the "
            f"{limits.PROGRAM_FILE_BYTES // limits.MIB} MiB of assembly text allowed; lower a "
            "smaller batch"
        )
    yield f"npusim {VERSION}"
    yield from _chip_lines(program.chip)
    for name in program.input_names:
        yield _tensor_line("input", name, program.tensors[name])
    for output in program.output_names:
        yield _tensor_line("output", output, program.tensors[output]) if output else "output none"
    for name, spec in program.tensors.items():
        if name in program.constants:
            yield _tensor_line("constant", name, spec)
            digits = program.constants[name].tobytes().hex()
            yield from (f"data {digits[at : at + 96]}" for at in range(0, len(digits), 96))
        elif name not in program.input_names and name not in program.output_names:
            yield _tensor_line("workspace", name, spec)
    for kernel in program.kernels:
        yield ""
        yield from _kernel_lines(kernel)


def _chip_lines(chip: Chip) -> Iterator[str]:
    base = chip.name if chip.name in PRESETS else chip.base or "ascend910b2"
    yield f"chip {base}" + (f" name={json.dumps(chip.name)}" if chip.name != base else "")
    preset = parameters(load_chip(base))
    for key, value in parameters(chip).items():
        if value != preset.get(key):
            text = json.dumps(",".join(value) if isinstance(value, tuple) else value)
            yield f"param {key}={text}"


def _tensor_line(role: str, name: str, spec: TensorSpec) -> str:
    line = f"{role} {name} shape={','.join(map(str, spec.shape))} dtype={spec.dtype}"
    line += f" format={spec.format}" + (f" groups={spec.groups}" if spec.groups > 1 else "")
    return line + (f" c0={spec.c0}" if spec.c0 * spec.itemsize != BLOCK else "")


def _kernel_lines(kernel: Kernel) -> Iterator[str]:
    code = kernel.code
    if transfer := transfer_of(kernel):
        yield _collective_line(transfer, kernel)
        return
    header = f"kernel {json.dumps(code.name)} unit={code.unit}"
    header += f" vectors={code.vectors}" if code.vectors else ""
    header += f" layer={json.dumps(kernel.layer)}" if kernel.layer else ""
    header += f" route={json.dumps(kernel.route)}" if kernel.route else ""
    yield header + ("" if code.macs is None else f" macs={code.macs}")
    if code.tiling:
        yield "tiling " + " ".join(f"{key}={json.dumps(v)}" for key, v in code.tiling.items())
    for index in range(code.cores):
        yield f"core {index}"
        for instruction in code.text(index):
            yield instruction_text(instruction, kernel.tensors)


def _collective_line(transfer: Transfer, kernel: Kernel) -> str:
    group, ends = transfer.group, kernel.tensors
    line = f"collective {transfer.kind} ranks={group.ranks} src={ends['src0']} dst={ends['dst0']}"
    line += f" stride={group.stride}" * (group.stride > 1) + f" chips={group.chips}" * bool(
        group.chips
    )
    return line + f" layer={json.dumps(kernel.layer)}" * bool(kernel.layer)
