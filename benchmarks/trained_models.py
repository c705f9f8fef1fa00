"""Exports six trained models, each with five samples and 200 other real inputs.

    python -m benchmarks.trained_models FOLDER --text FILE --images DIR --speech DIR [MODEL ...]

FILE has a sentence on each line, and the folders hold JPEG and WAV files. No sentence, picture or
recording is both a sample and unseen. Needs torch, transformers, timm, pillow and scipy, and
downloads the models (Apache 2.0, and MIT for GPT-2) from Hugging Face.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

SAMPLES, UNSEEN = 5, 200
TOKENS, RATE = 32, 16000
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_EAGER = {"attn_implementation": "eager"}


def _drawn(items):
    """The samples come first. If there are too few others, those are used again."""
    order = np.random.default_rng(0).permutation(len(items))
    return [items[i] for i in (*order[:SAMPLES], *np.resize(order[SAMPLES:], UNSEEN))]


def _tokens(name, text):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = _drawn(sorted(set(text.read_text("utf-8").splitlines())))
    tokens = tokenizer(lines, padding="max_length", truncation=True, max_length=TOKENS)
    return {key: np.int64(tokens[key]) for key in ("input_ids", "attention_mask")}


def _pixels(folder, side):
    """A random square of each picture, of at least half its shorter side."""
    from PIL import Image

    rng, crops = np.random.default_rng(0), []
    for path in _drawn(sorted(folder.glob("*.jpg"))):
        image = Image.open(path).convert("RGB")
        size = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(0, whole - size + 1)) for whole in image.size)
        crop = image.crop((left, top, left + size, top + size)).resize((side, side))
        crops.append(((np.float32(crop) / 255 - _MEAN) / _DEVIATION).transpose(2, 0, 1))
    return {"pixel_values": np.stack(crops)}


def _clips(folder, seconds):
    """The start of each recording, with silence after one that is too short."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    clips = []
    for path in _drawn(sorted(folder.rglob("*.wav"))):
        rate, sound = wavfile.read(path)
        clip = resample_poly(sound / 32768, RATE, rate)[: seconds * RATE]
        clips.append(np.pad(clip, (0, seconds * RATE - len(clip))).astype(np.float32))
    return clips


def flan_t5(data):
    import transformers

    name = "google/flan-t5-small"
    module = transformers.T5EncoderModel.from_pretrained(name, **_EAGER)
    return module, _tokens(name, data.text), ["last_hidden_state"]


def gpt2(data):
    """The library makes its mask with `vmap`, which cannot be traced, so it is given one."""
    import torch
    import transformers

    class Masked(transformers.GPT2Model):
        def forward(self, input_ids, attention_mask):
            allowed = torch.ones(TOKENS, TOKENS).tril() * attention_mask[:, None, None, :]
            mask = (1 - allowed) * torch.finfo(torch.float32).min
            return super().forward(input_ids=input_ids, attention_mask=mask)

    name = "openai-community/gpt2"
    module = Masked.from_pretrained(name, use_cache=False, **_EAGER)
    return module, _tokens(name, data.text), ["last_hidden_state"]


def whisper(data):
    """The encoder, on three seconds: it keeps the first 150 of its 1,500 positions."""
    import torch
    import transformers

    name, seconds, positions = "openai/whisper-tiny", 3, 150
    module = transformers.WhisperModel.from_pretrained(name, **_EAGER).encoder
    first = module.embed_positions.weight[:positions].clone()
    module.embed_positions = torch.nn.Embedding.from_pretrained(first)
    module.config.max_source_positions = positions
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    clips = _clips(data.speech, seconds)
    features = extract(clips, sampling_rate=RATE, max_length=seconds * RATE)["input_features"]
    return module, {"input_features": np.float32(features)}, ["last_hidden_state"]


def wav2vec2(data):
    import transformers

    name = "facebook/wav2vec2-base-960h"
    module = transformers.Wav2Vec2ForCTC.from_pretrained(name, **_EAGER)
    extract = transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
    values = extract(_clips(data.speech, 1), sampling_rate=RATE)["input_values"]
    return module, {"input_values": np.float32(values)}, ["logits"]


def dinov2(data):
    import transformers

    module = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small", **_EAGER)
    return module, _pixels(data.images, 112), ["last_hidden_state"]


def detr(data):
    import transformers

    module = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", **_EAGER
    )
    return module, _pixels(data.images, 160), ["logits", "pred_boxes"]


MODELS = {each.__name__: each for each in (flan_t5, whisper, dinov2, detr, wav2vec2, gpt2)}


def export(name, data, folder):
    import torch

    module, inputs, outputs = MODELS[name](data)

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *values):
            results = self.model(**dict(zip(inputs, values, strict=True)))
            return tuple(results[output] for output in outputs)

    (folder / "samples").mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Plain().eval(),
            tuple(torch.from_numpy(value[:2]) for value in inputs.values()),
            folder / "fp32.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={key: {0: "batch"} for key in (*inputs, *outputs)},
            opset_version=18,
            dynamo=False,
        )
    for index in range(SAMPLES):
        sample = {key: value[index : index + 1] for key, value in inputs.items()}
        np.savez(folder / "samples" / f"{index}.npz", **sample)
    np.savez(folder / "unseen.npz", **{key: value[SAMPLES:] for key, value in inputs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    for flag in ("--text", "--images", "--speech"):
        parser.add_argument(flag, type=Path, required=True)
    arguments = parser.parse_intermixed_args()
    for name in arguments.models:
        export(name, arguments, arguments.folder / name)


if __name__ == "__main__":
    main()
