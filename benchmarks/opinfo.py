"""PyTorch's own operator and module samples, captured and held against eager PyTorch.

python -m benchmarks.opinfo [NAME ...] [--types float32 ...] [--samples 3] [--seed 0]

Each sample is captured twice, as a call and with its backward pass, and run with numbers. The exit
status is 1 if one gives a wrong value or a raw exception. Float64 and complex are left out.
"""

import argparse
import copy
import random
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import npusim
from npusim.frontends.pytorch.tensors import tensor_of
from npusim.traces.tables import text_table

TYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
VERDICTS = ("right", "skipped", "refused", "wrong", "raw")  # from the best to the worst
# A few roundings in the 16-bit types; in float32, the sums of a whole layer in another order.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
WIDER = {torch.float32: torch.float64, torch.float16: torch.float32, torch.bfloat16: torch.float32}
MOST_SAMPLES = 300  # of one op, to choose from

# Only the shapes and types of these are compared, as of any call that draws random numbers.
UNINITIALISED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}
# PyTorch leaves open which of equal elements these pick. So an index counts by the element that it
# names, and a gradient by its sum over equal elements. The number is the place of `dim`.
TIES = {"topk": 2, "kthvalue": 2, "mode": 1, "sort": 1, "argsort": 1, "msort": 1}


class Call(torch.nn.Module):
    """A function or a module, with the tensors among its arguments as the only inputs."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__()
        self.function = function
        leaves, self.structure = tree_flatten((args, kwargs))
        self.others = [None if torch.is_tensor(leaf) else [leaf] for leaf in leaves]

    def forward(self, *tensors: Any) -> list[Any]:
        given = iter(tensors)
        leaves = [other[0] if other else next(given) for other in self.others]
        args, kwargs = tree_unflatten(leaves, self.structure)
        found = tree_leaves(self.function(*args, **kwargs))
        return [
            leaf if torch.is_tensor(leaf) else torch.tensor(leaf)
            for leaf in found
            if isinstance(leaf, torch.Tensor | int | float)
        ]


class Sample(NamedTuple):
    name: str
    number: int
    call: Call
    tensors: list[Any]


class Outcome(NamedTuple):
    sample: Sample
    verdict: str
    detail: str


def entries() -> dict[str, Any]:
    ops = {op.full_name: op for op in common_methods_invocations.op_db}
    return ops | {f"module.{module.name}": module for module in module_db}


def samples_of(name: str, entry: Any, dtype: Any, seed: int) -> Iterator[Sample]:
    """In a seeded order."""
    if dtype not in entry.supported_dtypes("cpu"):
        return
    torch.manual_seed(seed)
    random.seed(seed)
    is_module = name.startswith("module.")
    calls = list(islice((_module_calls if is_module else _op_calls)(entry, dtype), MOST_SAMPLES))
    order = random.Random(f"{seed} {name} {dtype}").sample(range(len(calls)), len(calls))
    for number in order:
        make, args, kwargs = calls[number]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        torch.manual_seed(seed)
        yield Sample(name, number, Call(make(), args, kwargs), _copies(tensors))


def _op_calls(op: Any, dtype: Any) -> Iterator[tuple[Any, Any, Any]]:
    function = partial(_with_picks, op.op, TIES[op.name]) if op.name in TIES else op.op
    trained = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in op.sample_inputs_func(op, "cpu", dtype, trained and dtype.is_floating_point):
        yield lambda: function, (sample.input, *sample.args), sample.kwargs


def _with_picks(op: Any, place: int, *args: Any, **kwargs: Any) -> Any:
    x, found = args[0].detach(), op(*args, **kwargs)
    if op is torch.msort or kwargs.get("stable"):
        return found
    *values, index = tree_leaves(found)
    dim = args[place] if len(args) > place else kwargs.get("dim", -1)
    return values, x.gather(dim, index if index.ndim == x.ndim else index.unsqueeze(dim))


def _over_ties(gradient: Any, x: Any) -> Any:
    kinds, kind = x.detach().flatten().unique(return_inverse=True)
    sums = torch.zeros(len(kinds)).index_add(0, kind, gradient.flatten().float())
    return sums[kind].reshape(x.shape).to(gradient.dtype)


def _module_calls(info: Any, dtype: Any) -> Iterator[tuple[Any, Any, Any]]:
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        for sample in info.module_inputs_func(info, "cpu", dtype, True, training):
            if (given := sample.forward_input) is None:
                continue

            def make(sample: Any = sample, training: bool = training) -> Any:
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
                if info.is_lazy:
                    module(*given.args, **given.kwargs)
                return module

            yield make, given.args, given.kwargs


def _copies(tensors: Sequence[Any], wider: bool = False) -> list[Any]:
    """With their strides, and what lies between their elements."""
    copies = [
        copy.deepcopy(t.detach()) if t.layout == torch.strided else t.detach().clone()
        for t in tensors
    ]
    copies = [t.to(WIDER.get(t.dtype, t.dtype)) for t in copies] if wider else copies
    return [new.requires_grad_(old.requires_grad) for new, old in zip(copies, tensors, strict=True)]


def weighted_sum(outputs: Sequence[Any]) -> Any:
    """A loss whose gradient differs from element to element, and is exact in every type."""
    terms = [
        (
            y.to_dense().float() * ((torch.arange(y.numel()) * 5 % 11 - 4.5) / 4).reshape(y.shape)
        ).sum()
        for y in outputs
        if y.requires_grad
    ]
    return sum(terms[1:], terms[0])


def eager(sample: Sample, backward: bool, wider: bool = False) -> dict[str, Any]:
    """PyTorch's results, and all that it may have changed, under a network's names for them."""
    call, tensors = sample.call, _copies(sample.tensors, wider)
    if isinstance(call.function, torch.nn.Module):
        call = copy.deepcopy(call)
        call._apply(lambda t: t.to(WIDER.get(t.dtype, t.dtype)) if wider else t)
    with torch.set_grad_enabled(backward), _attention_in_its_own_type():
        outputs = call(*tensors)
    given = _values(call, tensors)
    if not backward:
        return {f"output{number}": y for number, y in enumerate(outputs)} | given
    weighted_sum(outputs).backward()
    if sample.name in TIES:
        tensors[0].grad = _over_ties(tensors[0].grad, tensors[0])
    return {f"grad.{name}": t.grad for name, t in given.items() if t.grad is not None}


@contextmanager
def _attention_in_its_own_type() -> Iterator[None]:
    """By default the CPU does its products in float32, which no 16-bit kernel could match."""
    cuda = torch.backends.cuda
    before = cuda.fp16_bf16_reduction_math_sdp_allowed()
    cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cuda.allow_fp16_bf16_reduction_math_sdp(before)


def _values(call: Call, tensors: Sequence[Any]) -> dict[str, Any]:
    return call.state_dict(keep_vars=True) | {f"input{n}": t for n, t in enumerate(tensors)}


def _attempt(sample: Sample, backward: bool, wider: bool = False) -> dict[str, Any] | None:
    try:
        return eager(sample, backward, wider)
    except Exception:  # PyTorch itself lacks this type or this gradient
        return None


def judge(sample: Sample) -> Outcome | None:
    """The worse of the two passes, or None for a sample that is out of scope."""
    outcomes = []
    for backward in (False, True):
        before = torch.get_rng_state()
        if not (wanted := _attempt(sample, backward)):
            break
        if any(t.is_complex() or t.dtype == torch.float64 for t in wanted.values()):
            break
        has_values = torch.equal(before, torch.get_rng_state()) and sample.name not in UNINITIALISED
        try:
            verdict, detail = _judge_pass(sample, backward, wanted, has_values)
        except npusim.Error as error:
            verdict, detail = "refused", str(error)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            verdict, detail = "raw", f"{error!r:.200} in {frame.name}"
        outcomes.append(Outcome(sample, verdict, "backward: " * backward + detail))
    return max(outcomes, key=lambda outcome: VERDICTS.index(outcome.verdict), default=None)


def _judge_pass(
    sample: Sample, backward: bool, wanted: dict[str, Any], has_values: bool
) -> tuple[str, str]:
    network = npusim.pytorch.capture(
        sample.call,
        _copies(sample.tensors),
        loss=weighted_sum if backward else None,
        backward=backward,
        cube_math_type="keep_dtype",
    )
    if network.skipped:
        npusim.run(network)
        return "skipped", ", ".join(network.skipped)
    values = _values(sample.call, sample.tensors)
    arrays = npusim.run(network, values).outputs
    found = values | dict(zip(network.outputs, map(tensor_of, arrays), strict=True))
    if backward and sample.name in TIES:
        found["grad.input0"] = _over_ties(found["grad.input0"], found["input0"])
    exact = None
    for name, own in wanted.items():
        if name not in found:
            return "wrong", f"{name} is missing"
        ours, own = found[name].detach().to_dense(), own.detach().to_dense()
        if (ours.shape, ours.dtype) != (own.shape, own.dtype):
            return "wrong", f"{name} is {ours.dtype} {ours.shape}, not {own.dtype} {own.shape}"
        if has_values and not agrees(ours, own, own).all():
            exact = exact or _attempt(sample, backward, wider=True) or wanted
            if (bad := ~agrees(ours, own, exact[name].detach().to_dense())).any():
                pairs = f"{ours[bad][:3].tolist()}, not {own[bad][:3].tolist()}"
                return "wrong", f"{int(bad.sum())} of {bad.numel()} in {name}: {pairs}"
    return "right", ""


def agrees(ours: Any, own: Any, exact: Any) -> Any:
    """Where we are as near the `exact` result, from a wider type, as PyTorch's `own` must be."""
    same = (ours == own) | ((ours != ours) & (own != own))
    if ours.dtype not in TOLERANCE or exact.shape != own.shape or same.all():
        return same
    tolerance, ours, own, exact = TOLERANCE[ours.dtype], ours.double(), own.double(), exact.double()
    finite = exact.isfinite() & own.isfinite()
    # Sums cancel, so an element's error goes with the size of the others too.
    typical = exact[finite].abs().median().nan_to_num().clamp_min(0.5)
    allowed, own_error = tolerance * (exact.abs() + typical), (own - exact).abs()
    if finite.any():  # an ill-conditioned sample shows in PyTorch's own error
        allowed += 3 * max(
            own_error[finite].square().mean().sqrt(), (own_error - allowed)[finite].max()
        )
    return same | (ours == exact) | (exact.isfinite() & ((ours - exact).abs() <= allowed))


def sweep(names: Sequence[str], dtype: str, count: int, seed: int) -> Iterator[Outcome]:
    """`count` samples of each of these ops and modules that has the type."""
    known = entries()
    # PyTorch's wrapper would hide the draws, by putting the generator back.
    unseeded = mock.patch.object(
        common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)
    )
    with unseeded, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        for name in names:
            samples = samples_of(name, known[name], getattr(torch, dtype), seed)
            yield from islice(filter(None, map(judge, samples)), count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as sort, or module.nn.LSTM; default: all")
    parser.add_argument("--types", nargs="+", default=TYPES, choices=TYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each op and type")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true", help="list skipped and refused samples too")
    options = parser.parse_args()
    if strange := set(options.names) - set(entries()):
        parser.error(f"PyTorch has no samples named {', '.join(sorted(strange))}")
    rows, faults, listed = [], 0, VERDICTS[1 if options.all else 3 :]
    for dtype in options.types:
        start, counts, names = time.perf_counter(), Counter[str](), set()
        for sample, verdict, detail in sweep(
            options.names or list(entries()), dtype, options.samples, options.seed
        ):
            counts[verdict] += 1
            names.add(sample.name)
            if verdict in listed:
                print(f"{verdict} {dtype} {sample.name} #{sample.number}: {detail}", flush=True)
        figures = [len(names), counts.total(), *(counts[verdict] for verdict in VERDICTS)]
        rows.append([dtype, *map(str, figures), f"{time.perf_counter() - start:.0f}"])
        faults += counts["wrong"] + counts["raw"]
    print(text_table(["type", "ops", "samples", *VERDICTS, "seconds"], rows, ("type",)))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
