"""Collectives and published training runs, beside ours: python -m benchmarks.many_chips

With --fit, it gives the links' values that suit the collectives best. No run is fitted to.
"""

import argparse
import csv
import json
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import npusim
from npusim.cli.workloads import parallel_from
from npusim.traces.tables import text_table

Row = Mapping[str, str]
CHIP = npusim.load_chip("ascend910b2")
ROOMY = CHIP.replace({"hbm.size": "128GiB"})
_CONFIG_KEYS = {
    "num_hidden_layers": "blocks",
    "hidden_size": "hidden",
    "intermediate_size": "ffn",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "vocab_size": "vocabulary",
}
# Qwen3-0.6B on two stages of two replicas of the 910B4, as its profiles have it, in ms.
QWEN3_MEASURED = {"step": 810, "first stage's compute": 231, "last stage's compute": 400}


def rows_of(name: str) -> list[dict[str, str]]:
    with (Path(__file__).parent / "silicon" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def collective_error(row: Row, chip: npusim.Chip = CHIP) -> float:
    ranks = int(row["ranks"])
    each = int(row["whole_bytes"]) // 2 // ranks
    x = npusim.TensorSpec((each if row["op"] == "AllGather" else each * ranks,), "float16")
    ours = npusim.run(getattr(npusim.ops, row["op"])(ranks), x, chip=chip).time_us
    return ours / float(row["time_us"]) - 1


def collectives_table() -> str:
    errors = defaultdict(list)
    for row in rows_of("collectives"):
        for key in ((row["op"], row["ranks"]), ("all", "")):
            errors[key].append(abs(collective_error(row)))
    rows = [
        [*key, str(len(own)), f"{median(own):.1%}", f"{max(own):.1%}"]
        for key, own in sorted(errors.items())
    ]
    return text_table(
        ["collective", "ranks", "sizes", "median error", "worst"], rows, ["collective"]
    )


def collective_kinds() -> dict[str, float]:
    """The mean error of each kind, for the table of what a run can be trusted for."""
    errors = defaultdict(list)
    for row in rows_of("collectives"):
        errors[row["op"]].append(abs(collective_error(row)))
    return {kind: round(mean(own), 2) for kind, own in errors.items()}


def fitted() -> dict[str, float]:
    """The least mean error, on a grid."""
    rows, keys = rows_of("collectives"), ("link_bandwidth", "startup_us", "task_us")
    grid = product(np.arange(17.6, 19.3, 0.2) * 1e9, range(8, 25, 4), np.arange(4, 9.0))
    points = [{f"server.{k}": float(x) for k, x in zip(keys, own, strict=True)} for own in grid]

    def error(chip: npusim.Chip) -> float:
        return mean(abs(collective_error(row, chip)) for row in rows)

    return min(points, key=lambda point: error(CHIP.replace(point)))


def network_of(config: Mapping[str, Any], **options: Any) -> npusim.Network:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        recipe = {"dtype": "bfloat16", "step": True, "optimizer": "adamw", "clip_grad_norm": 1.0}
        return npusim.load_network(folder, **recipe, **options)


def run_of(row: Row) -> npusim.Result:
    config: dict[str, Any] = {key: int(row[own]) for key, own in _CONFIG_KEYS.items()}
    config |= {"model_type": "llama", "tie_word_embeddings": row["tied"] == "1"}
    sizes = {key: int(row[key]) for key in ("batch", "accumulate", "seq")}
    return npusim.run(
        network_of(config, **sizes, parallel=parallel_from([row["parallel"]])), chip=ROOMY
    )


def runs_table(only: str) -> str:
    cells, errors, mfus = [], [], []
    for row in (row for row in rows_of("runs") if only in row["name"]):
        started = time.process_time()
        result, measured = run_of(row), int(row["tokens_per_s_per_chip"])
        rate = (result.tokens_per_s or 0) / result.chips
        errors.append(rate / measured - 1)
        mfus.append(result.mfu * measured / rate)
        shares = (f"{us / result.time_us:.0%}" for us in result.breakdown.values())
        figures = f"{measured:,}", f"{rate:,.0f}", f"{errors[-1]:+.1%}", f"{mfus[-1]:.0%}", *shares
        peak, seconds = result.peak_hbm_bytes / 2**30, time.process_time() - started
        cells.append([row["name"], row["parallel"], *figures, f"{peak:.1f}", f"{seconds:.1f}"])
    header = [
        "run",
        "parallel",
        "tokens/s",
        "ours",
        "error",
        "its MFU",
        *result.breakdown,
        "GiB",
        "s",
    ]
    one = mean(abs(median(mfus) / mfu - 1) for mfu in mfus)
    return (
        f"{text_table(header, cells, header[:2])}\nmean error {mean(map(abs, errors)):.1%}, bias "
        f"{mean(errors):+.1%}; with one MFU of {median(mfus):.0%} for all, {one:.1%}"
    )


def qwen3_table() -> str:
    config = {"model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072}
    config |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    parallel = {"pp": 2, "dp": 2, "zero": 1}
    network = network_of(
        config | {"tie_word_embeddings": True}, seq=4096, accumulate=2, parallel=parallel
    )
    result = npusim.run(network, chip="ascend910b4")
    computing = (
        sum(k.time_us for k in result.kernels if k.rank == rank and k.stream == "compute")
        for rank in (0, 2)
    )
    pairs = zip(QWEN3_MEASURED.items(), (result.time_us, *computing), strict=True)
    rows = [[what, str(measured), f"{us / 1000:.0f}"] for (what, measured), us in pairs]
    return text_table(["Qwen3-0.6B, ms", "measured", "ours"], rows, ["Qwen3-0.6B, ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--only", default="", help="just the runs with this in their name")
    options = parser.parse_args()
    if options.fit:
        print(fitted())
    elif options.only:
        print(runs_table(options.only))
    else:
        print(collectives_table(), runs_table(""), qwen3_table(), sep="\n\n")


if __name__ == "__main__":
    main()
