"""The speed and memory targets, each beside its baseline: python -m benchmarks.speed

Every measurement is a fresh process on one thread, so npusim's caches start cold. PyTorch needs
16 GB for GPT-2's step. SCALE-Sim needs an older NumPy, so it is installed into .venv-scalesim.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from npusim.traces.tables import text_table

from .many_chips import rows_of
from .speed_jobs import Figures

ROOT = Path(__file__).parent.parent
RELEASE = "740200e"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Ratio(NamedTuple):
    """`job` and `baseline` are command lines of `speed_jobs`. After an @, the release runs it."""

    name: str
    job: str
    baseline: str
    target: float
    aim: float


RATIOS = (
    Ratio("ResNet-50's step", "step_timing resnet50 32", "step_pytorch resnet50 32", 0.12, 0.05),
    Ratio("GPT-2's step", "step_timing gpt2 4", "step_pytorch gpt2 4", 0.25, 0.05),
    Ratio("53 convolutions", "convolutions_timing 32", "convolutions_pytorch 32", 0.07, 0.03),
    Ratio("53 convolutions, numbers", "convolutions_numbers 4", "convolutions_pytorch 4", 4, 2),
    Ratio("ResNet-18, numbers", "step_numbers resnet18 4", "step_pytorch resnet18 4", 12, 5),
    Ratio("32x: convolutions", "convolutions_timing 1280", "convolutions_timing 40", 2.5, 1.2),
    Ratio("32x: ResNet-50", "step_timing resnet50 1024", "step_timing resnet50 32", 2.5, 1.2),
    Ratio("32x: GPT-2", "step_timing gpt2 128", "step_timing gpt2 4", 2.5, 1.2),
    Ratio("Llama 7B against GPT-2", "step_timing llama 1", "step_timing gpt2 4", 3, 1),
    Ratio("8x: causal attention", "attention_timing 32768", "attention_timing 4096", 6, 2),
    Ratio("32x: ViT-B, fused", "fused_timing vit_b16 256", "fused_timing vit_b16 8", 2, 1.2),
    Ratio("32x: ResNet-50, fused", "fused_timing resnet50 256", "fused_timing resnet50 8", 2, 1.2),
    Ratio(
        "53 convolutions, release", "convolutions_timing 32", "@ convolutions_timing 32", 0.75, 0.4
    ),
    Ratio("cross-entropy", "cross_entropy_timing 8192 128256", "step_timing resnet50 32", 1, 0.5),
    Ratio("run --out", "command resnet50 1", "command resnet50 0", 2, 1.5),
    Ratio("Llama-3-8B from its config", "language_timing 1", "step_timing resnet50 32", 1, 0.5),
    Ratio("Llama-3-8B, 64 micro-batches", "language_timing 64", "language_timing 1", 1.3, 1),
    Ratio("chips: 4,096 against 64", "cluster_timing 4096", "cluster_timing 64", 2, 1),
    Ratio("chips: a plan for 64", "plan_timing 64", "step_timing resnet50 32", 40, 20),
    *(
        Ratio(f"published: {row['name']}", f"published_timing {n}", "step_timing resnet50 32", 5, 2)
        for n, row in enumerate(rows_of("runs"))
    ),
)


def in_child(*command: object, root: Path = ROOT) -> Figures:
    done = subprocess.run(
        list(map(str, command)),
        cwd=root,
        env=os.environ | ONE_THREAD | {"PYTHONPATH": str(root), "PYTHONDONTWRITEBYTECODE": ""},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])


def measure(job: str) -> Figures:
    root = release() if job.startswith("@") else ROOT
    words = job.removeprefix("@").split()
    return in_child(sys.executable, ROOT / "benchmarks/speed_jobs.py", *words, root=root)


def release() -> Path:
    """Its source, out of the repository's history."""
    folder = ROOT / "out" / RELEASE
    if not folder.exists():
        subprocess.run(
            ["git", "clone", "-q", "--shared", "--no-checkout", ROOT, folder], check=True
        )
    subprocess.run(["git", "-C", folder, "checkout", "-q", RELEASE], check=True)
    return folder


def ratio_table(ratios: list[Ratio], runs: int) -> str:
    """Each job runs right after its baseline, as a shared machine's speed drifts."""
    jobs = dict.fromkeys(job for ratio in ratios for job in (ratio.baseline, ratio.job))
    rounds = [{job: measure(job) for job in jobs} for _ in range(runs)]
    rows = []
    for name, job, baseline, target, aim in ratios:
        ours = median(figures[job]["seconds"] for figures in rounds)
        theirs = median(figures[baseline]["seconds"] for figures in rounds)
        peak = max(figures[job]["peak"] for figures in rounds) / 2**20
        cells = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.3g}", f"{target}", f"{aim}"
        rows.append([name, *cells, f"{peak:.0f}"])
    header = ["median", "seconds", "baseline", "ratio", "target", "aim", "peak MiB"]
    return text_table(header, rows, ("median",))


def full_hd() -> str:
    timed, computed = measure("full_hd 0"), measure("full_hd 1")
    return (
        f"a full-HD layer peaks at {timed['peak'] / 2**20:.0f} MiB, and with numbers at "
        f"{computed['peak'] / 2**20:.0f}; its tensors take {computed['tensor_bytes'] / 2**20:.0f}"
    )


def scalesim() -> str:
    environment = ROOT / ".venv-scalesim"
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run(
            [environment / "bin/pip", "install", "-q", "scalesim==3.0.0", "numpy<2.3"], check=True
        )
        (environment / "installed").touch()
    theirs = in_child(environment / "bin/python", ROOT / "benchmarks/scalesim_layer.py")
    ours = measure("convolutions_timing 32")
    return (
        f"simulated MACs a second: {ours['macs'] / ours['seconds']:.2g}, against SCALE-Sim 3.0's "
        f"{theirs['macs'] / theirs['seconds']:.2g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="just the ratios with this in their name")
    parser.add_argument("--release", action="store_true", help=f"measure {RELEASE} instead")
    options = parser.parse_args()
    ratios = [ratio for ratio in RATIOS if options.only in ratio.name]
    if options.release:
        ratios = [
            r._replace(job=f"@ {r.job}", baseline=f"@ {r.baseline.removeprefix('@ ')}")
            for r in ratios
        ]
    print(ratio_table(ratios, options.runs))
    if not options.only:
        print(full_hd())
        print(scalesim())


if __name__ == "__main__":
    main()
