"""Exports any timm model or Transformers model type by name, with seeded random weights.

    python -m benchmarks.catalogue FOLDER NAME

NAME is a timm model, or `text:TYPE` or `image:TYPE` for Transformers. It writes NAME.onnx and
NAME.npz, with a batch of two.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks import zoo

LAYERS = 4  # Of a Transformers model. Its blocks are all alike, so more would only take longer.


def path_of(name, folder):
    return Path(folder) / f"{name.replace(':', '_')}.onnx"


def _from_timm(torch, name):
    import timm

    module = timm.create_model(name)
    return module, {"x": torch.randn(2, *module.default_cfg["input_size"])}


def _from_transformers(torch, kind, model_type):
    import transformers

    config = transformers.AutoConfig.for_model(model_type)
    if not hasattr(config, "depths") and getattr(config, "num_hidden_layers", 0) > LAYERS:
        config.num_hidden_layers = LAYERS
    if kind == "text":
        feeds = {"input_ids": torch.randint(5, min(config.vocab_size, 20000), zoo.TOKENS)}
        feeds["attention_mask"] = zoo.sample(torch, "attention_mask", zoo.TOKENS)
        config.use_cache = False
    else:
        size = getattr(config, "image_size", 224)
        feeds = {"pixel_values": torch.randn(2, 3, size, size)}
    module, _ = zoo.transformer(lambda _: transformers.AutoModel.from_config(config), feeds)
    return module, feeds


def export(name, folder):
    import torch

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if ":" in name:
        module, feeds = _from_transformers(torch, *name.split(":"))
    else:
        module, feeds = _from_timm(torch, name)
    for key, weight in module.named_parameters():
        # A layer scale starts near zero, which would hide its whole branch.
        if weight.ndim == 1 and not key.endswith("bias") and weight.abs().max() < 1e-3:
            weight.fill_(0.3)
    zoo.settle(torch, module, feeds)
    path = path_of(name, folder)
    arguments = tuple(feeds.values())
    torch.onnx.export(module.eval(), arguments, path, input_names=list(feeds), verbose=False)
    np.savez(path.with_suffix(".npz"), **{key: value.numpy() for key, value in feeds.items()})


if __name__ == "__main__":
    export(sys.argv[2], sys.argv[1])
