from itertools import product

import pytest

import npusim
from npusim.base.units import bytes_in

NUMBERS = [
    "0",
    "5",
    "007",
    "1_024",
    "1_0.5",
    ".5",
    "0.1",
    "8.2",
    "1.0005",
    "1e3",
    "1.6E+12",
    "5e-2",
]
FACTORS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
FACTORS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


@pytest.mark.parametrize("per", ["", "/s"])
@pytest.mark.parametrize("case", [str, str.lower, str.upper])
def test_every_spelling_gives_the_nearest_whole_number(per, case):
    for number, space, prefix in product(NUMBERS, ["", " ", "\xa0", "\t "], FACTORS):
        text = case(f" {number}{space}{prefix}B{per} ")
        assert bytes_in(text, per) == round(float(number) * FACTORS[prefix])
        assert bytes_in(number, per) == round(float(number))


@pytest.mark.parametrize(
    "key, text",
    [
        *product(["l1.size"], ["", "1,5MB", "1 024", "-1KiB", "1k", "1Gbit", "1MB/s", "1MB each"]),
        *product(["l1.size"], ["_1", "1__0", "inf", "1e999", "9" * 400, "1" + " " * 70 + "x"]),
        *product(["hbm.bandwidth"], ["1TB", "1TB/h", "1e12/s"]),
    ],
)
def test_anything_else_is_refused_with_an_example(key, text):
    with pytest.raises(npusim.Error, match=f"{key} is '.*, but must be a number with a unit, such"):
        npusim.load_chip("ascend910b2").replace({key: text})


@pytest.mark.parametrize("key, text", [("hbm.bandwidth", "800Gb/s"), ("l2.size", "64 Mib")])
def test_a_unit_of_bits_is_not_taken_for_bytes(key, text):
    with pytest.raises(npusim.Error, match=f"{key} is '{text}', but .* can mean bits or bytes"):
        npusim.load_chip("ascend910b2").replace({key: text})
