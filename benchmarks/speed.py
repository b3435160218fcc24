"""The speed and memory targets, each beside its baseline: python -m benchmarks.speed

Every measurement is a fresh process on one thread, so npusim's caches start cold. The work is the
backward pass of ResNet-50's 53 convolutions in float16 on ascend910b2, lowering included.
SCALE-Sim needs an older NumPy, so it is installed into .venv-scalesim on first use.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import npusim
from npusim.traces.tables import text_table

ROOT = Path(__file__).parent.parent
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def convolutions(batch: int) -> list[Any]:
    layers = npusim.load_network("resnet50", batch=batch).layers
    return [layer for layer in layers if isinstance(layer.op, npusim.ops.ConvolutionBackward)]


def timing(batch: int) -> dict[str, float]:
    network, start = npusim.Network(convolutions(batch)), time.perf_counter()
    result = npusim.run(network)
    return {
        "seconds": time.perf_counter() - start,
        "macs": sum(kernel.macs for kernel in result.kernels),
    }


def random_arrays(layer: Any, dtype: str) -> list[np.ndarray]:
    pattern = np.random.default_rng(0).standard_normal(100_003).astype(dtype)
    return [np.resize(pattern, spec.shape) for spec in layer.specs]


def numbers(batch: int) -> dict[str, float]:
    seconds = largest = 0.0
    for layer in convolutions(batch):
        arrays, start = random_arrays(layer, "float16"), time.perf_counter()
        outputs = npusim.run(layer.op, *arrays).outputs[:2]
        seconds += time.perf_counter() - start
        largest = max(largest, sum(array.nbytes for array in (*arrays, *outputs)))
    return {"seconds": seconds, "tensor_bytes": largest}


def pytorch(batch: int) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    seconds = 0.0
    for layer in convolutions(batch):
        tensors = [torch.from_numpy(array) for array in random_arrays(layer, "float32")]
        window, start = ([layer.op.stride] * 2, [layer.op.padding] * 2, [1, 1]), time.perf_counter()
        torch.ops.aten.convolution_backward(
            *tensors, None, *window, False, [0, 0], 1, [True, True, False]
        )
        seconds += time.perf_counter() - start
    return {"seconds": seconds}


def full_hd(batch: int) -> dict[str, float]:
    """A full-HD layer: timed only if `batch` is 0, else with numbers."""
    shapes = [(batch or 1, 8, 1080, 1920), (batch or 1, 32, 1080, 1920), (8, 32, 3, 3)]
    inputs = [
        np.ones(shape, "float16") if batch else npusim.TensorSpec(shape, "float16")
        for shape in shapes
    ]
    outputs = npusim.run(npusim.ops.ConvolutionBackward(padding=1), *inputs).outputs or ()
    return {"tensor_bytes": sum(tensor.nbytes for tensor in (*inputs, *outputs))}


def in_child(*command: Any) -> dict[str, float]:
    done = subprocess.run(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | ONE_THREAD,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def measure(job: str, batch: int) -> dict[str, float]:
    return in_child(sys.executable, "-m", "benchmarks.speed", "--job", job, "--batch", batch)


def scalesim() -> dict[str, float]:
    environment = ROOT / ".venv-scalesim"
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run(
            [environment / "bin/pip", "install", "-q", "scalesim==3.0.0", "numpy<2.3"], check=True
        )
        (environment / "installed").touch()
    return in_child(environment / "bin/python", ROOT / "benchmarks/scalesim_layer.py")


def report(runs: int) -> None:
    jobs = [("timing", 32), ("pytorch", 32), ("numbers", 4), ("pytorch", 4), ("timing", 320)]
    rounds = [[*(measure(*job) for job in jobs), scalesim()] for _ in range(runs)]
    timed, torch32, computed, torch4, large, other = (
        {key: median(sample[key] for sample in samples) for key in samples[0]}
        for samples in zip(*rounds, strict=True)
    )
    rates = [sample["macs"] / sample["seconds"] for sample in (timed, other)]
    rows = [
        [
            name,
            f"{ours['seconds']:.2f} s",
            f"{base['seconds']:.2f} s",
            f"{ours['seconds'] / base['seconds']:.3g}",
            target,
        ]
        for name, ours, base, target in (
            ("timing only, batch 32, against PyTorch", timed, torch32, "<= 0.25, aim 0.05"),
            ("with numbers, batch 4, against PyTorch", computed, torch4, "<= 8, aim 3"),
            ("timing only, batch 320, against batch 32", large, timed, "<= 12"),
        )
    ]
    rows.append(
        [
            "MAC/s, against SCALE-Sim 3.0",
            *(f"{rate:.3g}" for rate in rates),
            f"{rates[0] / rates[1]:,.0f}",
            ">= 10,000, aim 50,000",
        ]
    )
    for name, sample, limit in (
        ("memory, timing only, batch 320", large, 2**30),
        ("memory, timing only, full HD", measure("full_hd", 0), 2**30),
        ("memory, with numbers, batch 4", computed, None),
        ("memory, with numbers, full HD", measure("full_hd", 1), None),
    ):
        limit = limit or 3 * sample["tensor_bytes"] + 300e6
        rows.append(
            [
                name,
                f"{sample['peak'] / 1e6:.0f} MB",
                f"{limit / 1e6:.0f} MB",
                f"{sample['peak'] / limit:.2f}",
                "<= 1",
            ]
        )
    print(
        text_table(
            ["median", "npusim", "baseline or limit", "ratio", "target"], rows, ("median", "target")
        )
    )


def main() -> None:
    jobs = {job.__name__: job for job in (timing, numbers, pytorch, full_hd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--job", choices=jobs, help="take one measurement in this process")
    parser.add_argument("--batch", type=int, default=32)
    options = parser.parse_args()
    if options.job:
        figures = jobs[options.job](options.batch)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(json.dumps(figures | {"peak": peak}))
    else:
        report(options.runs)


if __name__ == "__main__":
    main()
