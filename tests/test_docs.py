"""The docs' code runs, and their tables list what the code has."""

import re
import shlex
from dataclasses import MISSING
from pathlib import Path

import pytest

import npusim
from npusim.base.units import size_text
from npusim.isa.chip import KEYS
from npusim.isa.instructions import MNEMONICS
from npusim.isa.operands import operands
from npusim.ops.operators.conv.routes import ROUTES
from tests.frontends.test_cli import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def run_blocks(text):
    """Run a page's code in the current folder, and count its blocks."""
    blocks, names = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text), {"__name__": __name__}
    for language, code in blocks:
        Path(f"block.{language}").write_text(code)
        if language == "python":
            exec(code, names)
        elif language == "toml":
            assert npusim.load_chip("block.toml").name == "block"
        elif language in ("csv", "npu"):
            assert "total on" in cli("run", f"block.{language}").stdout
        elif language == "sh":
            for command in re.findall(r"(?m)^(?:\.venv/bin/)?npusim (.*)", code):
                assert cli(*shlex.split(command, comments=True)).stdout
    return len(blocks)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_code_runs_and_links_lead_somewhere(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = path.read_text()
    run_blocks(text)
    for link in re.findall(r"\]\(([^)#]+)", text):
        assert (path.parent / link).exists(), link


def test_every_op_and_route_is_listed_in_order():
    text = page("operators.md")
    assert {name for name in npusim.ops.__all__ if f"`{name}`" not in text} == {"maths"}
    assert re.findall(r"(?m)^\| `(\w+)` \| (?:all|910B|950)\b", text) == [
        route.name for route in ROUTES
    ]


@pytest.mark.parametrize("mnemonic", MNEMONICS)
def test_every_instruction_is_listed_with_its_operands(mnemonic):
    fields = operands(mnemonic).values()
    required, optional = (
        " ".join(f.name for f in fields if (f.default is MISSING) == need) for need in (True, False)
    )
    listed = re.search(rf"(?m)^\|[^|]*`{mnemonic}`[^|]*\|([^|]*)\|", page("instructions.md"))[1]
    assert listed.strip() == (required + (f" [{optional}]" if optional else "")).strip()


def test_every_chip_key_is_listed():
    text = page("chips.md")
    assert [
        key for key in KEYS if f"`{key}`" not in text and f"`{key.split('.')[0]}`" not in text
    ] == []


@pytest.mark.parametrize("buffer", ["L1", "L0A", "L0C", "UB", "L2"])
def test_the_primer_has_each_generations_sizes(buffer):
    row = re.search(rf"(?m)^\| {buffer}\b[^|]*\| (.*) \|$", page("primer.md"))[1]
    chips = map(npusim.load_chip, ("ascend910a", "ascend910b2", "ascend950"))
    assert row.split(" | ") == [size_text(chip[f"{buffer.lower()}.size"]) for chip in chips]
