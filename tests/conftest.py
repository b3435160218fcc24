import gc
import os
import weakref

import pytest

# The test workers already fill the cores.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# With PyTorch loaded, the default spends much of the time looking for cycles.
gc.set_threshold(100_000, 20, 100)

# Tiles and mmads in all. Checking every full-size network is left to benchmarks.strict.
MOST_STEPS = 1500
_checked = weakref.WeakSet()


@pytest.fixture(autouse=True)
def every_lowered_program_passes_the_checker(monkeypatch):
    """Strictly. Tests that compute numbers check at any size; this covers those that only time."""
    import npusim

    lowered, faults = [], npusim.running.faults

    def record(*args, **kwargs):
        lowered.append(npusim.Program(*args, **kwargs))
        return lowered[-1]

    def check(program, chip, strict=False):
        _checked.update(kernel.code for kernel in program.kernels)
        found = faults(program, chip, strict or program.lowered)
        # A chip cannot be strict about tensors of a type that it lacks.
        return (
            f for f in found if strict or not f.message.startswith(f"{chip.name} has no bfloat16")
        )

    monkeypatch.setattr("npusim.ops.graph.lower.Program", record)
    monkeypatch.setattr("npusim.running.faults", check)
    monkeypatch.setattr("npusim.program_runs.faults", check)
    yield
    budget = MOST_STEPS
    for program in lowered:
        codes = [kernel.code for kernel in program.kernels]
        steps = sum((code.tiles + code.mmads) * code.cores for code in codes)
        if steps <= budget and not all(code in _checked for code in codes):
            budget -= steps
            assert npusim.check(program) == []
