"""Times SCALE-Sim 3.0 on one 56x56, 64 to 64, 3x3 layer.

speed.py runs it in its own environment.
"""

import configparser
import json
import tempfile
import time
from pathlib import Path

from scalesim.scale_sim import scalesim

CONFIG = {
    "general": {"run_name": "layer"},
    "run_presets": {"InterfaceBandwidth": "CALC", "UseRamulatorTrace": False},
    "architecture_presets": {
        "ArrayHeight": 64,  # 4,096 MACs a cycle, as in one cube
        "ArrayWidth": 64,
        "Dataflow": "ws",
        "IfmapOffset": 0,
        "FilterOffset": 10_000_000,
        "OfmapOffset": 20_000_000,
        "ReadRequestBuffer": 32,
        "WriteRequestBuffer": 32,
        **{f"{operand}SramSzkB": 256 for operand in ("Ifmap", "Filter", "Ofmap")},
    },
    "layout": {
        operand + key: value
        for operand in ("Ifmap", "Filter")
        for key, value in {
            "CustomLayout": False,
            "SRAMBankBandwidth": 10,
            "SRAMBankNum": 10,
            "SRAMBankPort": 2,
        }.items()
    },
    "sparsity": {"SparsitySupport": False},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config, topology, layout = (
            Path(folder, name) for name in ("chip.cfg", "layer.csv", "layout.csv")
        )
        parser = configparser.ConfigParser()
        parser.read_dict(CONFIG)
        with config.open("w") as file:
            parser.write(file)
        topology.write_text("header,\nlayer,58,58,3,3,64,64,1,\n")  # its sizes include the padding
        layout.write_text("header,\n")
        simulator = scalesim(True, False, str(config), str(topology), str(layout))
        start = time.perf_counter()
        simulator.run_scale(folder)
        print(json.dumps({"seconds": time.perf_counter() - start, "macs": 56 * 56 * 64 * 64 * 9}))


if __name__ == "__main__":
    main()
