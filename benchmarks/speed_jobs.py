"""One measurement in this process, as JSON: python -m benchmarks.speed_jobs JOB [ARGUMENT ...]"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import npusim

Figures = dict[str, float]
TOKENS = {"gpt2": 1024, "llama": 4096}


def timed(work: Callable[[], object]) -> Figures:
    start = time.perf_counter()
    work()
    return {"seconds": time.perf_counter() - start}


def convolutions(batch: int) -> list[Any]:
    layers = npusim.load_network("resnet50", batch=batch).layers
    return [layer for layer in layers if isinstance(layer.op, npusim.ops.ConvolutionBackward)]


def random_arrays(layer: Any, dtype: str) -> list[np.ndarray]:
    pattern = np.random.default_rng(0).standard_normal(100_003).astype(dtype)
    return [np.resize(pattern, spec.shape) for spec in layer.specs]


def convolutions_timing(batch: int) -> Figures:
    network, start = npusim.Network(convolutions(batch)), time.perf_counter()
    macs = sum(kernel.macs for kernel in npusim.run(network).kernels)
    return {"seconds": time.perf_counter() - start, "macs": macs}


def convolutions_numbers(batch: int) -> Figures:
    seconds = largest = 0.0
    for layer in convolutions(batch):
        arrays, start = random_arrays(layer, "float16"), time.perf_counter()
        outputs = npusim.run(layer.op, *arrays).outputs[:2]
        seconds += time.perf_counter() - start
        largest = max(largest, sum(array.nbytes for array in (*arrays, *outputs)))
    return {"seconds": seconds, "tensor_bytes": largest}


def convolutions_pytorch(batch: int) -> Figures:
    import torch

    seconds = 0.0
    for layer in convolutions(batch):
        tensors = [torch.from_numpy(array) for array in random_arrays(layer, "float32")]
        window, start = ([layer.op.stride] * 2, [layer.op.padding] * 2, [1, 1]), time.perf_counter()
        torch.ops.aten.convolution_backward(
            *tensors, None, *window, False, [0, 0], 1, [True, True, False]
        )
        seconds += time.perf_counter() - start
    return {"seconds": seconds}


def model_and_inputs(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers as tf

    torch.manual_seed(0)
    if name in TOKENS:
        words = torch.randint(30_000, (batch, TOKENS[name]))
        inputs = {"input_ids": words, "labels": words}
        if name == "llama":
            return tf.LlamaForCausalLM(tf.LlamaConfig()), inputs
        return tf.GPT2LMHeadModel(tf.GPT2Config()), inputs
    small = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = tf.ResNetConfig(num_labels=1000, **(small if name == "resnet18" else {}))
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return tf.ResNetForImageClassification(config), {"pixel_values": images, "labels": labels}


def optimizer_of(name: str, model: Any) -> Any:
    import torch

    if name == "gpt2":
        return torch.optim.AdamW(model.parameters())
    return None if name == "llama" else torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def captured(name: str, model: Any, inputs: dict[str, Any]) -> npusim.Network:
    autocast = "bfloat16" if name in TOKENS else "float16"
    optimizer = optimizer_of(name, model)
    return npusim.pytorch.capture(model, inputs, optimizer=optimizer, autocast=autocast)


def step_timing(name: str, batch: int) -> Figures:
    """The HBM is made large enough for any batch."""
    import torch

    with torch.device("meta"):
        model, inputs = model_and_inputs(name, batch)
    start = time.perf_counter()
    network = captured(name, model, inputs)
    capture = time.perf_counter() - start
    chip = npusim.load_chip("ascend910b2").replace({"hbm.size": "1024GiB"})
    return timed(lambda: npusim.run(network, chip=chip)) | {"capture": capture}


def step_numbers(name: str, batch: int) -> Figures:
    model, inputs = model_and_inputs(name, batch)
    network = captured(name, model, inputs)
    return timed(lambda: npusim.run(network, model.state_dict() | inputs))


def step_pytorch(name: str, batch: int) -> Figures:
    model, inputs = model_and_inputs(name, batch)
    optimizer = optimizer_of(name, model)

    def step() -> None:
        model(**inputs).loss.backward()
        optimizer.step()

    return timed(step)


def attention_timing(length: int) -> Figures:
    x = npusim.TensorSpec((1, 32, length, 128), "float16")
    stats = npusim.TensorSpec((2, 1, 32, length), "float32")
    forward, backward = npusim.ops.Attention(causal=True), npusim.ops.AttentionGrad(causal=True)
    return timed(lambda: (npusim.run(forward, x, x, x), npusim.run(backward, *[x] * 5, stats)))


def cross_entropy_timing(rows: int, vocabulary: int) -> Figures:
    """The example's two kernels, bound to PyTorch's function."""
    import torch

    from examples.cross_entropy import FusedCrossEntropy

    function = torch.nn.functional.cross_entropy
    npusim.pytorch.bind(function, FusedCrossEntropy())
    with torch.device("meta"):
        logits = torch.empty(rows, vocabulary, dtype=torch.bfloat16, requires_grad=True)
        labels = torch.zeros(rows, dtype=torch.long)
    network = npusim.pytorch.capture(function, (logits, labels))
    return timed(lambda: npusim.run(network))


def fused_timing(name: str, batch: int) -> Figures:
    network = npusim.load_network(name, batch=batch, step=True, fuse=True)
    return timed(lambda: npusim.run(network))


def language_timing(accumulate: int) -> Figures:
    chip = npusim.load_chip("ascend910b2").replace({"hbm.size": "256GiB"})
    options = {"seq": 8192, "recompute": True, "accumulate": accumulate}
    load = partial(npusim.load_network, "llama3_8b", dtype="bfloat16", step=True, **options)
    return timed(lambda: npusim.run(load(), chip=chip))


def cluster_timing(chips: int) -> Figures:
    """With 32 micro-batches for each replica."""
    parallel = {"tp": 8, "pp": 4, "dp": chips // 32, "zero": 1, "sequence_parallel": True}
    options = {"optimizer": "adamw", "seq": 4096, "accumulate": 32, "parallel": parallel}
    return timed(lambda: npusim.run(npusim.load_network("llama2_70b", step=True, **options)))


def published_timing(number: int) -> Figures:
    from benchmarks.many_chips import rows_of, run_of

    return timed(lambda: run_of(rows_of("runs")[number]))


def plan_timing(chips: int) -> Figures:
    return timed(
        lambda: npusim.plan("llama2_70b", chips=chips, global_batch=512, seq=4096, workers=1)
    )


def command(name: str, writes: int) -> Figures:
    """The whole process of `npusim run --step`."""
    words = [sys.executable, "-m", "npusim", "run", name, "--batch", "32", "--step"]
    with tempfile.TemporaryDirectory() as folder:
        words += ["--out", folder] * writes
        return timed(lambda: subprocess.run(words, check=True, capture_output=True))


def full_hd(numbers: int) -> Figures:
    shapes = [(1, 8, 1080, 1920), (1, 32, 1080, 1920), (8, 32, 3, 3)]
    make = np.ones if numbers else npusim.TensorSpec
    inputs = [make(shape, "float16") for shape in shapes]
    outputs = npusim.run(npusim.ops.ConvolutionBackward(padding=1), *inputs).outputs or ()
    return {"tensor_bytes": sum(tensor.nbytes for tensor in (*inputs, *outputs))}


JOBS = (
    convolutions_timing,
    convolutions_numbers,
    convolutions_pytorch,
    step_timing,
    step_numbers,
    step_pytorch,
    attention_timing,
    cross_entropy_timing,
    fused_timing,
    language_timing,
    cluster_timing,
    published_timing,
    plan_timing,
    command,
    full_hd,
)


def main(job: str, *arguments: str) -> None:
    measure = {job.__name__: job for job in JOBS}[job]
    figures = measure(*(int(word) if word.isdigit() else word for word in arguments))
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps(figures | {"peak": peak * unit}))


if __name__ == "__main__":
    main(*sys.argv[1:])
