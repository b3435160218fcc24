"""Finished points on disk, each named by a hash of all that its result depends on."""

import hashlib
import json
import sys
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from npusim.base.errors import Error
from npusim.base.files import read_bytes, require_writable, write_text
from npusim.isa.chip import Chip, parameters
from npusim.ops.graph.network import Network
from npusim.version import VERSION

FORMAT_VERSION = 1
FIGURES = ("cycles", "time_us", "error", "energy_j", "peak_hbm_bytes", "skipped_us")
TOTALS = ("layer", "kernel", "phase", "bound")
Outcome = dict[str, Any]  # has those
_MOST_BYTES = 2**27


def _is_whole(outcome: Outcome) -> bool:
    numbers = (outcome[name] for name in FIGURES if name != "error")
    totals = all(isinstance(row, dict) for key in TOTALS for row in outcome[key])
    if outcome["error"] is not None:
        return totals and isinstance(outcome["error"], str) and not any(numbers)
    return totals and all(isinstance(number, int | float) for number in numbers)


@cache
def simulator_version() -> str:
    """The release, and a hash of its code: a clone changes between releases."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    # Folder by folder, as rglob would not follow a clone's links to isa, ops and traces.
    within = (path for part in root.iterdir() if part.is_dir() for path in part.rglob("*.py"))
    for path in sorted((*root.glob("*.py"), *within)):
        digest.update(path.read_text("utf-8").encode())
    return f"{VERSION}+{digest.hexdigest()[:12]}"


def require_same_simulator(version: str) -> None:
    """On a worker."""
    if version != simulator_version():
        raise Error(
            f"a worker has npusim {simulator_version()}, not {version}; install the same on all"
        )


def network_digest(network: Network) -> str:
    edges: Any = network.nodes, network.state, network._outputs, network._orders
    edges += network._recipe, network._anatomy
    described = network.layers, network.fractal, network.fuse, edges
    modules = sorted({type(node.op).__module__ for node in network.nodes})
    sources = (_source(name) for name in modules if not name.startswith("npusim."))
    return hashlib.sha256("".join([repr(described), *sources]).encode()).hexdigest()


def _source(module: str) -> str:
    """Of a user's ops, so that an edited kernel is timed again. One from a notebook always is."""
    try:
        return Path(sys.modules[module].__file__ or "").read_bytes().hex()
    except (KeyError, AttributeError, OSError):
        return uuid.uuid4().hex


def point_key(network: str, chip: Chip, options: object) -> str:
    return hashlib.sha256(
        repr((simulator_version(), network, chip.name, parameters(chip), options)).encode()
    ).hexdigest()[:32]


class Store:
    def __init__(self, out: Path | None) -> None:
        self.folder = out and out / "points"
        if self.folder:
            require_writable(self.folder / "point.json")

    def get(self, key: str) -> Outcome | None:
        """None if the point is not there, is damaged, or was timed by other code."""
        if not self.folder:
            return None
        try:
            kept: Outcome = json.loads(read_bytes(self.folder / f"{key}.json", _MOST_BYTES))
            current = (kept["version"], kept["npusim"]) == (FORMAT_VERSION, simulator_version())
            return kept if current and _is_whole(kept) else None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None

    def put(self, key: str, point: dict[str, Any], outcome: Outcome) -> None:
        if self.folder:
            kept = {
                "version": FORMAT_VERSION,
                "npusim": simulator_version(),
                "point": point,
                **outcome,
            }
            write_text(self.folder / f"{key}.json", json.dumps(kept, default=str) + "\n")
