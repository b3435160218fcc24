"""Models from transformers' configurations, and two of our own. `small` ones have no dropout."""

# ruff: noqa: E501

import pytest
import torch
import torch.nn.functional as F
import transformers as t
from torch import nn


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU()
            )

        self.top, self.middle, self.bottom = (
            block(3, width),
            block(width, 2 * width),
            block(2 * width, 2 * width),
        )
        self.up = nn.ConvTranspose2d(4 * width, width, 2, 2)
        self.head = nn.Sequential(block(2 * width, width), nn.Conv2d(width, 5, 1))

    def forward(self, pixel_values, labels):
        top = self.top(pixel_values)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(
            self.bottom(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear"
        )
        merged = torch.cat([top, self.up(torch.cat([middle, bottom], 1))], 1)
        return {"loss": F.cross_entropy(self.head(merged), labels)}


class ResNet3d(nn.Module):
    def __init__(self, width):
        super().__init__()

        def unit(before, after, kernel, stride):
            conv = nn.Conv3d(before, after, kernel, stride, kernel // 2, bias=False)
            return nn.Sequential(conv, nn.BatchNorm3d(after))

        self.stem = nn.Sequential(
            unit(3, width, 3, (1, 2, 2)), nn.ReLU(True), nn.MaxPool3d(3, 2, 1)
        )
        self.body = nn.Sequential(
            unit(width, 2 * width, 3, 2), nn.ReLU(True), unit(2 * width, 2 * width, 3, 1)
        )
        self.shortcut, self.fc = unit(width, 2 * width, 1, 2), nn.Linear(2 * width, 2)

    def forward(self, pixel_values, labels):
        x = self.stem(pixel_values)
        y = self.body(x)
        y += self.shortcut(x)
        return {
            "loss": F.cross_entropy(self.fc(F.adaptive_avg_pool3d(y.relu_(), 1).flatten(1)), labels)
        }


BLOCK = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
_QUIET = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_WORDS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {
    "d_model": 32,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 40))
    },
    **_WORDS,
}
# The class, its configuration's, and what makes it small.
LIBRARY = {
    "resnet": (t.ResNetForImageClassification, t.ResNetConfig, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
    "mobilenet_v2": (t.MobileNetV2ForImageClassification, t.MobileNetV2Config, {"depth_multiplier": 0.1, "classifier_dropout_prob": 0, "output_stride": 8, "finegrained_output": False}),
    "efficientnet": (
        t.EfficientNetForImageClassification,
        t.EfficientNetConfig,
        {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320, "dropout_rate": 0, "drop_connect_rate": 0, "kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2], "num_block_repeats": [1, 2], "expand_ratios": [1, 6], "initializer_range": 0.5},
    ),
    "convnext": (t.ConvNextForImageClassification, t.ConvNextConfig, {"num_stages": 2, "hidden_sizes": [8, 24], "depths": [1, 1], "layer_scale_init_value": 0.5}),
    "vit": (t.ViTForImageClassification, t.ViTConfig, BLOCK | {"image_size": 32, "patch_size": 8}),
    "swin": (t.SwinForImageClassification, t.SwinConfig, {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "drop_path_rate": 0}),
    "bert": (t.BertForMaskedLM, t.BertConfig, BLOCK | _QUIET | _WORDS),
    "gpt2": (t.GPT2LMHeadModel, t.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} | _WORDS),
    "llama": (t.LlamaForCausalLM, t.LlamaConfig, BLOCK | _WORDS | {"num_key_value_heads": 2}),
    "t5": (t.T5ForConditionalGeneration, t.T5Config, {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 2, "dropout_rate": 0, "decoder_start_token_id": 0}),
    "whisper": (t.WhisperForConditionalGeneration, t.WhisperConfig, SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}),
    "segformer": (
        t.SegformerForSemanticSegmentation,
        t.SegformerConfig,
        {"depths": [1] * 4, "hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 8, "drop_path_rate": 0, "classifier_dropout_prob": 0, "num_labels": 5},
    ),
}  # fmt: skip
# Of a full-size model, whose other blocks would only repeat these.
_TWO_BLOCKS = {
    "resnet": {"depths": [2] * 4},
    "efficientnet": {"depth_coefficient": 0.5},
    "convnext": {"depths": [2] * 4},
    "swin": {"depths": [2] * 4},
    **{name: {"num_hidden_layers": 2} for name in ("vit", "bert", "gpt2", "llama")},
}
OWN = {"unet": UNet, "resnet3d": ResNet3d}
TEXT = ("bert", "gpt2", "llama", "t5")


def case(name, *more):
    """One model's tests run on one worker, which then lowers its kernels once."""
    return pytest.param(name, *more, marks=pytest.mark.xdist_group(name))


def build(name, small=True):
    """The model in training mode, and its inputs."""
    torch.manual_seed(0)
    if name in OWN:
        model = OWN[name](4 if small else 32)
    else:
        kind, config, shrunk = LIBRARY[name]
        model = kind(config(**shrunk) if small else config(**_TWO_BLOCKS.get(name, {})))
    side, words = 32 if small else 224, torch.randint(3, 50, (2, 9 if small else 128))
    if name in TEXT:
        mask = torch.ones_like(words)
        mask[1, -2:] = 0
        return model.train(), {"input_ids": words, "attention_mask": mask, "labels": words.clone()}
    if name == "whisper":
        return model.train(), {"input_features": torch.randn(2, 8, 20), "labels": words}
    pixels = torch.randn(2, 3, *[8] * (name == "resnet3d"), side, side)
    labels = torch.randint(0, 2, (2, side, side) if name in ("unet", "segformer") else (2,))
    return model.train(), {"pixel_values": pixels, "labels": labels}
