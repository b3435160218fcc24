"""Exported sequence models: BERT with named axes, and the recurrent layers."""

# ruff: noqa: E501

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import npusim
from tests.frontends.onnx_files import assert_as_reference, inferred, normal, outputs, written

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def assert_step(found, model, loss):
    """Exporters rename, transpose and reorder weights, so the gradients are held by their sizes."""
    loss.backward()
    np.testing.assert_allclose(found["loss"], loss.item(), 1e-5)
    ours = np.concatenate([g.ravel() for name, g in found.items() if name.startswith("grad.")])
    theirs = np.concatenate([p.grad.ravel() for p in model.parameters()])
    np.testing.assert_allclose(np.sort(ours), np.sort(theirs), 1e-3, 1e-6)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 12}
        config = transformers.BertConfig(
            vocab_size=20, num_hidden_layers=1, num_attention_heads=2, pad_token_id=None, **sizes
        )
        self.model = transformers.BertForSequenceClassification(config)
        for parameter in self.parameters():  # exporters store equal ones once
            nn.init.normal_(parameter, std=0.3)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).logits


@pytest.mark.parametrize("dynamo", [False, True])
def test_bert_with_named_axes(tmp_path, dynamo):
    torch.manual_seed(0)
    model, path, names = Bert().eval(), tmp_path / "m.onnx", ["input_ids", "attention_mask"]
    axes = dict.fromkeys(names, {0: "batch", 1: "sequence"})
    example = torch.ones(2, 4, dtype=torch.long), torch.tensor([[1, 1, 1, 0]] * 2)
    dynamic = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(
        model,
        example,
        path,
        input_names=names,
        opset_version=18,
        dynamo=dynamo,
        verbose=False,
        **dynamic,
    )
    with pytest.raises(npusim.Error, match=r"sizes=\{'sequence': \.\.\.\}"):
        npusim.load_network(path, inference=True)
    ids, mask = torch.randint(20, (3, 7)), (torch.arange(7) < torch.tensor([[7], [2], [5]])).long()
    feeds = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    options = {"batch": 3, "sizes": {"sequence": 7}}
    assert_as_reference(path, feeds, 1e-4, 1e-5, **options)
    labels = torch.tensor([0, 1, 1])
    found = outputs(path, feeds | {"input2": labels}, step=True, **options)
    assert_step(found, model, F.cross_entropy(model(ids, mask), labels))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(3, 4, 2, **options)

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize(
    "kind, options, dynamo",
    [
        (nn.LSTM, {}, False),
        (nn.LSTM, {"bidirectional": True, "batch_first": True}, True),
        (nn.GRU, {"bidirectional": True}, False),
        (nn.GRU, {}, True),
        (nn.RNN, {"nonlinearity": "relu", "batch_first": True}, False),
    ],
)
def test_an_exported_recurrent_layer_is_pytorchs(tmp_path, kind, options, dynamo):
    torch.manual_seed(0)
    model, path = Recurrent(kind, **options).eval(), tmp_path / "m.onnx"
    example, x = (
        torch.randn((n, 3, 3) if options.get("batch_first") else (3, n, 3)) for n in (2, 5)
    )
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    y = model(x)
    np.testing.assert_allclose(inferred(path, {"x": x}, batch=5)[0], y.detach(), 1e-4, 1e-6)
    labels = torch.arange(15) % 4
    found = outputs(path, {"x": x, "input1": labels}, batch=5, step=True)
    assert_step(found, model, F.cross_entropy(y.flatten(0, 1), labels))


def test_samples_of_different_lengths(tmp_path):
    model, x, lengths = nn.GRU(3, 4, bidirectional=True, bias=False), normal(4, 2, 3), [4, 2]
    state = model.state_dict()
    order = [*range(4, 8), *range(4), *range(8, 12)]  # ONNX has the update gate first
    w, r = (
        np.stack([state[f"weight_{k}_l0{way}"][order] for way in ("", "_reverse")])
        for k in ("ih", "hh")
    )
    text = """g (float[4,2,3] x, int32[2] n) => (float[] y, float[] h) {
        y, h = GRU<hidden_size=4, direction="bidirectional", linear_before_reset=1>(x, w, r, , n) }"""
    y, h = inferred(written(tmp_path, text, w=w, r=r), {"x": x, "n": np.array(lengths, np.int32)})
    with torch.no_grad():
        packed, last = model(nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths))
    padded = nn.utils.rnn.pad_packed_sequence(packed)[0]
    np.testing.assert_allclose(y.transpose(0, 2, 1, 3).reshape(4, 2, 8), padded, 1e-4, 1e-6)
    np.testing.assert_allclose(h, last, 1e-4, 1e-6)
