"""Exports trained DistilBERT (SST-2) and ResNet-18, each with real inputs in a seeded order.

    python -m benchmarks.trained_classifiers distilbert dev.tsv FOLDER
    python -m benchmarks.trained_classifiers resnet18 IMAGES FOLDER

Needs torch, transformers and pillow, and downloads both models (Apache 2.0) from Hugging Face.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

TOKENS = 32
INPUTS = 496
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def distilbert(sentences, count):
    """`sentences` is a text file with one on each line, before any tab."""
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    lines = [line.split("\t")[0] for line in sentences.read_text("utf-8").splitlines()]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        _some(lines, count), padding="max_length", truncation=True, max_length=TOKENS
    )
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, attn_implementation="eager", use_kernels=False
    )
    return module, {key: np.int64(tokens[key]) for key in ("input_ids", "attention_mask")}


def resnet18(images, count):
    """`images` is a folder of JPEG files."""
    import transformers
    from PIL import Image, ImageOps

    def pixels(path):
        square = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
        return ((np.float32(square) / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1)

    files = sorted(p for p in images.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    module = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", use_kernels=False
    )
    return module, {"pixel_values": np.stack(list(map(pixels, _some(files, count))))}


def export(module, example, path):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *values):
            return self.model(**dict(zip(example, values, strict=True))).logits

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Logits().eval(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["logits"],
            opset_version=17,
            dynamo=False,
        )


def _some(items, count):
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))[:count]]


if __name__ == "__main__":
    make = {"distilbert": distilbert, "resnet18": resnet18}[sys.argv[1]]
    source, folder = map(Path, sys.argv[2:])
    folder.mkdir(parents=True, exist_ok=True)
    module, inputs = make(source, INPUTS)
    export(module, {name: value[:1] for name, value in inputs.items()}, folder / "float.onnx")
    np.savez(folder / "inputs.npz", **inputs)
