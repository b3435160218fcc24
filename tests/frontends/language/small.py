"""Small language models, as transformers computes them and as the simulator does."""

import json

import numpy as np
import torch
import transformers

import npusim

KEYS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 33,
}
SEQ = 8
# Few cores, as the numbers take a while on each.
CHIP = npusim.load_chip("ascend910b2").replace({"cube.cores": 2, "vector.cores": 4})
OPTIMISERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "adamw": torch.optim.AdamW,
}


def written(folder, kind="llama", **keys):
    """A key that is `...` is left out."""
    keys = {"model_type": kind} | KEYS | ({"head_dim": 8} if kind == "qwen3" else {}) | keys
    (folder / "config.json").write_text(json.dumps({k: v for k, v in keys.items() if v is not ...}))
    return folder


def model_in(folder):
    """With norms and biases that are not all ones and zeros, so that a mistake in them shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config).float()
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.2 + (weight.ndim == 1) * 0.5
    return model


def batch_of(rows, seq=SEQ, vocabulary=33, ignored=0.3, seed=0):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(0, vocabulary, (rows, seq))
    labels = np.where(rng.random((rows, seq)) < ignored, -100, tokens)
    return {"input_ids": torch.tensor(tokens), "labels": torch.tensor(labels)}


def their_step(model, batch, optimizer, clip=None):
    """By the names of a network's outputs. It moves the model on."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    found = {f"grad.{name}": weight.grad.clone() for name, weight in model.named_parameters()}
    optimizer.step()
    found |= {name: weight.detach().clone() for name, weight in model.named_parameters()}
    return {name: x.numpy() for name, x in ({"loss": loss.detach()} | found).items()}


def our_step(network, values, chip=CHIP):
    result = npusim.run(network, values, chip=chip)
    outputs = dict(zip(network.outputs, result.outputs, strict=True))
    for specs, arrays in ((network.outputs, outputs), (network.state, result.state)):
        assert {n: (x.shape, x.dtype.name) for n, x in arrays.items()} == {
            n: (spec.shape, spec.dtype) for n, spec in specs.items()
        }
    return outputs, result.state


def assert_same(ours, theirs, before=None, within=2e-4):
    """A new weight is judged by its change, which is far smaller than it."""
    assert ours.keys() == theirs.keys()
    largest = max(np.abs(x).max() for name, x in theirs.items() if name.startswith("grad."))
    for name, wanted in theirs.items():
        start = np.asarray(before[name]) if before and name in before else 0
        room = within * np.abs(wanted - start).max() + 1e-6 * largest + 3e-7 * np.abs(start).max()
        np.testing.assert_allclose(ours[name], wanted, rtol=0, atol=room, err_msg=name)


def check_step(folder, batch, steps=1, optimizer="sgd", **options):
    """The step that `options` describe is Hugging Face's, on the whole batch."""
    model, (rows, seq) = model_in(folder), batch["input_ids"].shape
    batches = options.get("accumulate", 1) * options.get("parallel", {}).get("dp", 1)
    network = npusim.load_network(
        folder, rows // batches, "float32", step=True, optimizer=optimizer, seq=seq, **options
    )
    theirs, state = OPTIMISERS[optimizer](model.parameters()), {}
    for _ in range(steps):
        before = {name: x.clone() for name, x in model.state_dict().items()}
        ours, state = our_step(network, batch | before | state)
        wanted = their_step(model, batch, theirs, options.get("clip_grad_norm"))
        if optimizer == "adamw":  # it divides a gradient that is all rounding by itself
            noise = [name for name in wanted if name.endswith("k_proj.bias") and name in before]
            ours |= {name: wanted[name] for name in noise}
        assert_same(ours, wanted, before, within=2e-4 if optimizer == "sgd" else 2e-2)
    return ours
