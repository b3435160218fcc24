"""PyTorch's side of the built-in networks, as functions of a dict with torchvision's names."""

import numpy as np
import torch
import torch.nn.functional as F


def resnet18(p, x):
    def unit(conv, norm, x, stride):
        w = p[f"{conv}.weight"]
        x = F.conv2d(x, w, None, stride, w.shape[2] // 2)
        p[f"{norm}.num_batches_tracked"] += 1
        names = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(p[f"{norm}.{name}"] for name in names), training=True)

    x = F.max_pool2d(F.relu(unit("conv1", "bn1", x, 2)), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in p else 1
        y = F.relu(unit(f"{name}.conv1", f"{name}.bn1", x, stride))
        y = unit(f"{name}.conv2", f"{name}.bn2", y, 1)
        x = unit(f"{name}.downsample.0", f"{name}.downsample.1", x, 2) if stride > 1 else x
        x = F.relu(y + x)
    return F.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])


def vit(heads, p, x):
    def pair(name):
        return p[f"{name}.weight"], p[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], *pair(name), 1e-6)

    x = F.conv2d(x, *pair("conv_proj"), p["conv_proj.weight"].shape[2]).flatten(2).mT
    x = torch.cat([p["class_token"].expand(len(x), -1, -1), x], 1) + p["encoder.pos_embedding"]
    for name in (key[:-12] for key in p if key.endswith(".ln_1.weight")):
        own, y = f"{name}.self_attention", norm(f"{name}.ln_1", x).transpose(0, 1)
        weights = p[f"{own}.in_proj_weight"], p[f"{own}.in_proj_bias"], None, None, False, 0.0
        y, _ = F.multi_head_attention_forward(
            y, y, y, x.shape[2], heads, *weights, *pair(f"{own}.out_proj")
        )
        x = x + y.transpose(0, 1)
        y = F.gelu(F.linear(norm(f"{name}.ln_2", x), *pair(f"{name}.mlp.0")))
        x = x + F.linear(y, *pair(f"{name}.mlp.3"))
    return F.linear(norm("encoder.ln", x)[:, 0], *pair("heads.head"))


def random_values(network, seed=0):
    rng, values = np.random.default_rng(seed), {}
    for name, spec in network.inputs.items():
        if spec.dtype == "int64":
            values[name] = np.asarray(rng.integers(0, 1000, spec.shape))
            continue
        fan_in = 1 if name.startswith("input") else np.prod(spec.shape[1:])
        array = rng.standard_normal(spec.shape, np.float32) * np.float32(fan_in**-0.5)
        scale = len(spec.shape) == 1 and name.endswith(("weight", "var"))
        values[name] = 1 + np.abs(array) / 4 if scale else array
    return values


def step(forward, values, optimiser, dtype=torch.float64, device="cpu"):
    """What a step's outputs should be, by their names."""
    p = {name: torch.tensor(a, device=device) for name, a in values.items()}
    p = {name: t.to(dtype) if t.is_floating_point() else t for name, t in p.items()}
    fixed = ("input", "running_", "num_batches")
    weights = {n: t.requires_grad_() for n, t in p.items() if not any(word in n for word in fixed)}
    loss = F.cross_entropy(forward(p, p["input0"]), p["input1"])
    loss.backward()
    optimiser(weights.values()).step()
    changed = {name: t for name, t in p.items() if not name.startswith("input")}
    return {"loss": loss, **{f"grad.{n}": t.grad for n, t in weights.items()}, **changed}
