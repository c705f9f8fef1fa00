"""Exports real architectures to ONNX, with seeded random weights, so that nothing is downloaded.

    python -m benchmarks.zoo FOLDER [NAME ...]

Needs torch, torchvision, timm and transformers, and onnxscript for RT-DETR.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

IMAGE = (1, 3, 224, 224)
TOKENS = (2, 48)


def _torchvision(name):
    import torchvision

    return torchvision.models.get_model(name), {"x": IMAGE}


def _timm(name):
    import timm

    return timm.create_model(name), {"x": IMAGE}


def transformer(build, inputs, outputs=("last_hidden_state",), **fixed):
    import torch
    import transformers

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build(transformers)

        def forward(self, *values):
            result = self.model(**dict(zip(inputs, values, strict=True)), **fixed)
            return tuple(result[name] for name in outputs)

    return Flat(), inputs


def _eager(config):
    config._attn_implementation = "eager"
    return config


def _detr(t):
    backbone = t.ResNetConfig(out_features=["stage4"])
    return t.DetrForObjectDetection(_eager(t.DetrConfig(backbone_config=backbone)))


def _rt_detr(t):
    """Small, but for the encoder's width and the image. Below those, the exporter folds the
    float64 arithmetic of the position embedding away.
    """
    sizes = [16, 32, 64, 128]
    backbone = t.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=sizes, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    config = t.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=sizes[1:],
        encoder_hidden_dim=256,
        hidden_expansion=0.125,
        encoder_ffn_dim=128,
        d_model=64,
        decoder_in_channels=[256] * 3,
        decoder_ffn_dim=128,
        decoder_layers=2,
        num_queries=20,
        num_labels=8,
        initializer_range=0.1,
    )
    return t.RTDetrForObjectDetection(config)


TEXT = {"input_ids": TOKENS, "attention_mask": TOKENS}
ARCHITECTURES = {
    "resnet50": lambda: _torchvision("resnet50"),
    "mobilenet_v3": lambda: _torchvision("mobilenet_v3_large"),
    "googlenet": lambda: _torchvision("googlenet"),
    "convnext": lambda: _torchvision("convnext_tiny"),
    "swin": lambda: _torchvision("swin_t"),
    "maxvit": lambda: _torchvision("maxvit_t"),
    "vit": lambda: _timm("vit_small_patch16_224"),
    "efficientnet": lambda: _timm("efficientnet_b0"),
    "detr": lambda: transformer(_detr, {"pixel_values": IMAGE}, ("logits", "pred_boxes")),
    "bert": lambda: transformer(lambda t: t.BertModel(_eager(t.BertConfig())), TEXT),
    "gpt2": lambda: transformer(
        lambda t: t.GPT2Model(_eager(t.GPT2Config())), TEXT, use_cache=False
    ),
    "whisper_encoder": lambda: transformer(
        lambda t: t.WhisperModel(_eager(t.WhisperConfig())).encoder,
        {"input_features": (1, 80, 3000)},
    ),
}
SHALLOW = {"alexnet": lambda: _torchvision("alexnet")}


# Exported by PyTorch's default exporter, with its own opset and its weights in a second file.
BY_DEFAULT_EXPORTER = {
    "rt_detr": lambda: transformer(
        _rt_detr, {"pixel_values": (1, 3, 512, 512)}, ("logits", "pred_boxes")
    ),
}


def export(name, folder):
    """Writes NAME.onnx and NAME.npz, and returns the model's path."""
    import torch

    torch.manual_seed(0)
    module, shapes = (ARCHITECTURES | SHALLOW | BY_DEFAULT_EXPORTER)[name]()
    feeds = {key: sample(torch, key, shape) for key, shape in shapes.items()}
    settle(torch, module, feeds)
    path = Path(folder) / f"{name}.onnx"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(feeds.values()),
            path,
            input_names=list(feeds),
            dynamic_axes={"x": {0: "batch"}} if name == "maxvit" else None,
            **({} if name in BY_DEFAULT_EXPORTER else {"opset_version": 18, "dynamo": False}),
        )
    np.savez(path.with_suffix(".npz"), **{key: value.numpy() for key, value in feeds.items()})
    return path


def lower_case_einsums(source, target):
    model = onnx.load(source)
    for node in model.graph.node:
        if node.op_type == "Einsum":
            node.attribute[0].s = node.attribute[0].s.lower()
    onnx.save(model, target)


def sample(torch, name, shape):
    if name == "input_ids":
        return torch.randint(1000, 20000, shape)
    if name == "attention_mask":
        return (torch.arange(shape[1]) < torch.tensor([[shape[1]], [shape[1] - 9]])).long()
    return torch.randn(shape)


def settle(torch, module, feeds):
    """Untrained batch norms and zeroed heads let the signal die or explode; trained ones do not."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim > 1 and not parameter.any():
                parameter.normal_(std=0.02)
        module.eval()
        norms = [m for m in module.modules() if isinstance(m, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
            # Random weights with full-size gains are chaotic, which no trained network is.
            norm.weight.fill_(0.5)
            norm.bias.fill_(0.5)
            norm.train()
        if norms:
            module(
                *(torch.cat([v, torch.randn_like(v), torch.randn_like(v)]) for v in feeds.values())
            )


if __name__ == "__main__":
    for chosen in sys.argv[2:] or ARCHITECTURES:
        print(export(chosen, sys.argv[1]), flush=True)
