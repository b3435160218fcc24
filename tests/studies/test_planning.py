"""The planner, against simulating every way."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client

import npusim
from npusim.frontends.language.loading import read_model
from npusim.studies.planning.ways import Way, all_ways
from tests.cli.test_files import command
from tests.frontends.language.small import written

KEYS = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 1000}
CHIP = npusim.load_chip("ascend910b2").replace({"cube.cores": 2, "vector.cores": 4})
SIZES = {"chips": 4, "global_batch": 4, "seq": 128}


def simulated(folder, row, chip=CHIP):
    options = {key: row[key] for key in ("batch", "accumulate", "recompute", "parallel")}
    network = npusim.load_network(
        folder, dtype="bfloat16", step=True, optimizer="adamw", seq=128, **options
    )
    return npusim.run(network, chip=chip)


def test_its_first_rows_are_the_fastest_of_all_ways(tmp_path):
    written(tmp_path, **KEYS)
    plan = npusim.plan(tmp_path, chip=CHIP, executor=ThreadPoolExecutor(1), **SIZES)
    ways = [
        way for way in all_ways(read_model(tmp_path)[1], *SIZES.values()) if isinstance(way, Way)
    ]
    ways = [w for w in ways if w.recipe.zero < (2 if w.recipe.accumulate > 1 else 3)]  # all fit
    times = sorted(simulated(tmp_path, way.keywords).time_us for way in ways)
    assert [row["time_us"] for row in plan.rows[:10]] == times[:10] and len(plan.rows) < len(ways)
    best = simulated(tmp_path, plan.rows[0])
    assert all(
        plan.rows[0][key] == getattr(best, key) for key in ("tokens_per_s", "mfu", "peak_hbm_bytes")
    )
    assert (best.chips, best.samples_per_s * best.time_us) == (4, pytest.approx(4e6))
    assert {row["reason"] for row in plan.left_out} == {"split", "time"}
    assert "tp is 4, but must divide" in str(plan)


def test_on_dask_it_recomputes_as_far_as_memory_asks_and_says_what_does_not_fit(tmp_path):
    chip, sizes = CHIP.replace({"hbm.size": "66MiB"}), SIZES | {"global_batch": 16}
    with Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as client:
        plan = npusim.plan(written(tmp_path, **KEYS), chip=chip, executor=client, **sizes)
    assert any(row["recompute"] for row in plan.rows + plan.left_out)
    assert all(row["peak_hbm_bytes"] <= 0.953 * chip.hbm.size for row in plan.rows)
    assert "do not fit the memory" in str(plan)
    for row in [row for row in plan.left_out if row["reason"] == "memory"][:4]:
        with pytest.raises(npusim.Error, match="would take"):
            simulated(tmp_path, row, chip)


def test_the_command_prints_rows_or_says_that_nothing_fits(tmp_path, capsys):
    words = f"plan {written(tmp_path)} --chips 2 --global-batch 1 --seq 8 --workers 1"
    command(f"{words} --json")
    assert json.loads(capsys.readouterr().out)["rows"][0]["parallel"]["dp"] == 1
    with pytest.raises(npusim.Error, match="no way to train it fits"):
        command(f"{words} --set hbm.size=1KiB")
    assert "it needs at least" in capsys.readouterr().out
    with pytest.raises(npusim.Error, match="cannot be split over so many chips"):
        command(f"{words} --chips 7")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model": "resnet50"}, "must be a language model"),
        ({"chips": 0}, "chips is 0"),
        ({"dtype": "int8"}, "dtype"),
        ({"chip": "ascend910a"}, "--dtype float16"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(npusim.Error, match=message):
        npusim.plan(**{"model": "llama2_7b"} | SIZES | changes)
