"""Repairs the encoder of the trained T5-small, whose activations overflow FP16.

    python -m benchmarks.half_transformer FOLDER [--export-only]

The export needs torch and transformers, and downloads google-t5/t5-small (Apache 2.0).
"""

import argparse
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

BATCH, LENGTH = 16, 256
SENTENCES = (
    "The ferry left the harbour an hour late, and nobody on the quay could say why.",
    "Prices rose by 3.4 percent in March, after a fall of 0.2 percent in February.",
    "Boil the lentils for twenty minutes, then add the onions and a little salt.",
    "She asked whether the second bridge had been inspected since the flood.",
    "A compiler may reorder these two loads, unless a fence stands between them.",
    "By noon the snow had stopped, and the road over the pass was open again.",
)


def export(model):
    import torch
    import transformers

    name = "google-t5/t5-small"
    encoder = transformers.T5EncoderModel.from_pretrained(name, attn_implementation="eager")
    rng = np.random.default_rng(0)
    texts = [
        "summarize: " + " ".join(rng.choice(SENTENCES, rng.integers(8, 16))) for _ in range(BATCH)
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt"
    )

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = encoder

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    names = ["input_ids", "attention_mask"]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Encoder().eval(),
            tuple(tokens[key] for key in names),
            model,
            input_names=names,
            output_names=["hidden"],
            dynamic_axes={key: {0: "batch", 1: "length"} for key in (*names, "hidden")},
            opset_version=18,
            dynamo=False,
        )
    np.savez(model.with_suffix(".npz"), **{key: tokens[key].numpy() for key in names})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--export-only", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    model, fixed = arguments.folder / "t5.onnx", arguments.folder / "t5_fixed.onnx"
    if not model.exists():
        export(model)
    if arguments.export_only:
        return
    fixed.unlink(missing_ok=True)
    saved = model.with_suffix(".json")
    flags = ["--input", model.with_suffix(".npz"), "--fp16", "--no-journal", "--json", saved]
    subprocess.run([sys.executable, "-m", "bisect_trt", "fix", model, *flags, "-o", fixed])
    found = json.loads(saved.read_text())
    fix, nodes = found["fix"], int(found["model"]["nodes"])
    if fix["status"] != "fixed":
        sys.exit(fix["summary"])
    wide, half, mixed = (1e3 * fix[f"latency_{key}"] for key in ("float32", "before", "after"))
    kept = len(fix["float32_nodes"])
    print(f"{kept} of {nodes} nodes in FP32 ({kept / nodes:.1%})")
    print(f"FP32 {wide:.3f} ms, FP16 {half:.3f} ms, fixed {mixed:.3f} ms")
    print(f"Speed-up retained: {(wide / mixed - 1) / (wide / half - 1):.0%}")


if __name__ == "__main__":
    main()
