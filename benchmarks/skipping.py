"""How far skipping ahead moves each kernel's cycles: python -m benchmarks.skipping"""

import npusim
from npusim.traces.tables import text_table

CHIPS = ("ascend910a", "ascend910b2", "ascend950")
NETWORKS = ("alexnet", "resnet50", "mobilenet_v2", "vit_b16")
BATCH = 64


def compare(name: str, chip: str) -> list[str]:
    network = npusim.load_network(name, batch=BATCH, step=True)
    quick, exact = (npusim.run(network, chip=chip, exact=exact) for exact in (False, True))
    pairs = list(zip(quick.kernels, exact.kernels, strict=True))
    errors = [abs(ours.cycles / exact.cycles - 1) for ours, exact in pairs]
    total = quick.cycles / exact.cycles - 1
    moved = sum(error > 0 for error in errors)
    return [name, chip, str(len(errors)), str(moved), f"{max(errors):.2%}", f"{total:+.3%}"]


def main() -> None:
    header = ["network", "chip", "kernels", "moved", "worst", "step"]
    rows = [compare(name, chip) for name in NETWORKS for chip in CHIPS]
    print(text_table(header, rows, ("network", "chip")))


if __name__ == "__main__":
    main()
