"""A fused cross-entropy and its gradient, in the place of PyTorch's in an unchanged model.

Each kernel reads the logits once, and neither stores the probabilities.
"""

from dataclasses import dataclass

import torch
import transformers

import npusim
from npusim import TensorSpec, ops
from npusim.ops import Op, TileOp, maths

IGNORED = -100


def row_tiles(core, count, step):
    for number in core.grid(-(-count // step)):
        yield slice(number * step, (number + 1) * step)


def column_tiles(core, count, step):
    """A loop's iterations must be alike, so a shorter last tile comes after it."""
    for number in core.loop(count // step):
        yield slice(number * step, (number + 1) * step)
    if count % step:
        yield slice(count - count % step, count)


def is_label(core, columns, labels):
    return core.indices(columns, axis=1).to("float32") == labels


class RowLosses(TileOp):
    """Each row's loss, and the logarithm of its sum of exponentials."""

    inputs = ("logits", "labels")
    outputs = ("losses", "log_sums")
    tunable = {"rows": (8, 4), "cols": (2048, 1024)}

    def infer(self, logits, labels):
        return [TensorSpec(labels.shape, "float32")] * 2

    def kernel(self, core, logits, labels, losses, log_sums, rows, cols):
        for own in row_tiles(core, labels.shape[0], rows):
            label = core.load(labels[own, None]).to("float32")
            most, total, chosen = label * 0 - 3e38, label * 0, label * 0
            for columns in column_tiles(core, logits.shape[1], cols):
                tile = core.load(logits[own, columns]).to("float32")
                chosen += maths.where(is_label(core, columns, label), tile, 0).sum(axis=1)
                new = maths.maximum(most, tile.max(axis=1))
                total = total * maths.exp(most - new) + maths.exp(tile - new).sum(axis=1)
                most = new
            log_sum = maths.log(total) + most
            core.store(log_sums[own], log_sum)
            core.store(losses[own], maths.where(label == IGNORED, 0, log_sum - chosen))


class RowLossesGrad(TileOp):
    """(softmax - one-hot) * scale, and zeros in the rows that are ignored."""

    inputs = ("logits", "labels", "log_sums", "scale")
    outputs = ("dlogits",)
    tunable = RowLosses.tunable

    def kernel(self, core, logits, labels, log_sums, scale, dlogits, rows, cols):
        for own in row_tiles(core, labels.shape[0], rows):
            label = core.load(labels[own, None]).to("float32")
            log_sum = core.load(log_sums[own, None])
            weight = maths.where(label == IGNORED, 0, core.load(scale))
            for columns in column_tiles(core, logits.shape[1], cols):
                p = maths.exp(core.load(logits[own, columns]) - log_sum)
                error = maths.where(is_label(core, columns, label), p - 1, p)
                core.store(dlogits[own, columns], error * weight)


@dataclass(frozen=True)
class FusedCrossEntropy(Op):
    """The mean over the labels that count. The outputs after the loss are for the gradient."""

    inputs = ("logits", "labels")
    outputs = ("loss", "log_sums", "count")

    def expand(self, logits, labels):
        losses, log_sums = RowLosses()(logits, labels)
        count = ops.ReduceSum(dtype="float32")(ops.Compare("ne")(labels, IGNORED))
        return ops.Div()(ops.ReduceSum()(losses), count), log_sums, count

    def gradient(self, call):
        (logits, labels), (_, log_sums, count) = call.x, call.y
        return [RowLossesGrad()(logits, labels, log_sums, ops.Div()(call.dy[0], count)), None]


if __name__ == "__main__":
    config = transformers.LlamaConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2
    )
    with torch.device("meta"):
        model, words = transformers.LlamaForCausalLM(config), torch.zeros(1, 2048, dtype=torch.long)
    for name, op in (("PyTorch's", None), ("fused", FusedCrossEntropy())):
        npusim.pytorch.bind(torch.nn.functional.cross_entropy, op)
        step = npusim.pytorch.capture(model, {"input_ids": words, "labels": words})
        result = npusim.run(step)
        print(f"{name}: {result.time_us:,.0f} us, {result.peak_hbm_bytes / 2**20:,.0f} MiB")
