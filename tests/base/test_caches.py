"""What lowering and timing remember stays within bounds."""

import gc

import npusim
from npusim import TensorSpec, ops
from npusim.base import caches


def test_a_sweep_over_many_chips_holds_no_more_than_one_over_few(monkeypatch):
    monkeypatch.undo()  # the fixture that checks each program keeps it
    x, w = TensorSpec((2, 20, 9, 9), "float16"), TensorSpec((24, 20, 3, 3), "float16")
    base = npusim.load_chip("ascend910b2")

    def held_after(chips):
        for number in chips:
            chip = base.replace({"hbm.latency_ns": 100 + number})
            npusim.run(ops.Convolution(), x, w, chip=chip)
            npusim.run(ops.MaxPool(2), x, chip=chip)
        gc.collect()
        return caches.entries(), sum(type(own) is type(base) for own in gc.get_objects())

    caches.clear()
    assert held_after(range(15)) == held_after(range(15, 40))
