"""A profile as a row for each distinct kernel: python -m benchmarks.compact PROFILE CHIP OUT.csv"""

import csv
import sys
from collections import defaultdict
from statistics import median

import npusim
from npusim.frontends.replay.history import with_warmth
from npusim.frontends.replay.launch import AI_CORE, Launch, Stored
from npusim.frontends.replay.profile import read_profile

PIPES = {"mac": "cube", "vec": "vector"} | {
    pipe: pipe for pipe in ("scalar", "mte1", "mte2", "mte3", "fixpipe")
}


def tensor_text(tensors: tuple[Stored, ...]) -> str:
    return ";".join(
        f"{'x'.join(map(str, t.shape))} {t.dtype} {t.format} {t.groups}".removesuffix(" 1")
        for t in tensors
    )


def _busy(rows: list[dict[str, str]], column: str) -> str:
    """Of the kind of core on which the pipe is busier."""
    names = [f"{prefix}{column}_time(us)" for prefix in ("", "aic_", "aiv_")]
    times = [median(_number(row[n]) for row in rows) for n in names if n in rows[0]]
    return f"{max(times):.4g}" if any(times) else ""


def _outside_cores(rows: list[dict[str, str]]) -> str:
    """Its duration, less its time in the cores."""
    names = [name for name in ("aicore_time(us)", "aiv_time(us)") if name in rows[0]]
    inside = [max((_number(row[name]) for name in names), default=0) for row in rows]
    pairs = zip(rows, inside, strict=True)
    return f"{median(float(row['Duration(us)']) - us for row, us in pairs):.2f}" * all(inside)


def _number(cell: str) -> float:
    return float(cell.replace("N/A", "") or 0)


def main(path: str, chip: str, out: str) -> None:
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    groups: dict[Launch, list] = defaultdict(list)
    pairs = with_warmth(list(read_profile(path)), npusim.load_chip(chip))
    for row, (launch, warmth) in zip(rows, pairs, strict=True):
        if launch.engine == AI_CORE:
            kernel = launch._replace(line=0, name="", time_us=0, core="")
            groups[kernel].append((launch.time_us, warmth, row))
    with open(out, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        header = ["type", "cores", "hf32", "inputs", "outputs", "count", "time_us", "total_us"]
        writer.writerow([*header, "held", "dirty", "has_code", "launch", *PIPES.values()])
        for launch, own in groups.items():
            times, states, recorded = zip(*own, strict=True)
            state = sorted(states)[len(states) // 2]
            writer.writerow(
                [launch.type, launch.cores, int(launch.hf32)]
                + [tensor_text(launch.inputs), tensor_text(launch.outputs), len(own)]
                + [f"{median(times):.2f}", f"{sum(times):.1f}"]
                + [" ".join(f"{share:g}" for share in state.held), f"{state.dirty:g}"]
                + [round(median(own.has_code for own in states)), _outside_cores(list(recorded))]
                + [_busy(list(recorded), column) for column in PIPES]
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
