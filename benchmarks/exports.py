"""Makes five real mistakes in an export, with both of PyTorch's exporters, and sees what is named.

    python -m benchmarks.exports FOLDER [--only PATTERN]

It needs torch, torchvision, transformers and onnxscript, and no GPU. The architectures are real,
in small sizes and with seeded weights.
"""

import argparse
import dataclasses
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import onnxscript
import torch
import torchvision
import transformers
from torch import nn
from torch.onnx.verification import verify_onnx_program

import bisect_trt

SMALL = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
EAGER = {"attn_implementation": "eager"}
TOLERANCE = 1e-3  # For PyTorch's own check, which gives differences and no verdict.


@dataclasses.dataclass
class Case:
    net: nn.Module
    samples: list[tuple]  # The first is the one that is traced.
    module: str = ""  # Where the mistake is.
    after_export: Callable[[], object] = lambda: None
    free_axis: int | None = None  # Of the first input.


class First(nn.Module):
    """The first result of a Transformers model."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)[0]


def resnet():
    net = torchvision.models.resnet18(num_classes=10)
    net(torch.randn(4, 3, 32, 32))  # So that the batch norms have statistics of their own.
    return Case(net.eval(), [(torch.randn(2, 3, 32, 32),)])


def mobilenet():
    net = torchvision.models.mobilenet_v3_small(num_classes=10)
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    net(torch.randn(8, 3, 64, 64))
    return Case(net.eval(), [(torch.randn(2, 3, 64, 64),)])


def ids(length=12):
    return (torch.randint(100, (2, length)),)


def bert():
    config = transformers.BertConfig(vocab_size=100, intermediate_size=128, **SMALL, **EAGER)
    return Case(First(transformers.BertModel(config)).eval(), [ids()])


def albert():
    """One layer, called three times."""
    config = transformers.AlbertConfig(100, 32, intermediate_size=128, **SMALL, **EAGER)
    return Case(First(transformers.AlbertModel(config)).eval(), [ids()])


def vit():
    config = transformers.ViTConfig(image_size=32, intermediate_size=128, **SMALL, **EAGER)
    return Case(First(transformers.ViTModel(config)).eval(), [(torch.randn(2, 3, 32, 32),)])


class WhisperStep(nn.Module):
    """Whisper's decoder on new tokens, as people wrap it to export it."""

    def __init__(self):
        super().__init__()
        sizes = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 4}
        config = transformers.WhisperConfig(decoder_ffn_dim=128, encoder_layers=0, **sizes, **EAGER)
        self.decoder = transformers.models.whisper.modeling_whisper.WhisperDecoder(config)

    def forward(self, tokens, audio, past_len):
        decoder = self.decoder
        positions = decoder.embed_positions(tokens, past_key_values_length=int(past_len))
        hidden = decoder.embed_tokens(tokens) + positions
        for layer in decoder.layers:
            hidden = layer(hidden, encoder_hidden_states=audio)[0]
        return decoder.layer_norm(hidden)


def baked_length():
    samples = [(*ids(3), torch.randn(2, 10, 64), past) for past in (5, 9)]
    return Case(WhisperStep().eval(), samples, "decoder.embed_positions", free_axis=1)


class ScaledIfLong(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        if x.shape[1] > 16:
            x = x * 0.5
        return self.inner(x)


def traced_branch():
    case = bert()
    layer = case.net.net.encoder.layer[1]
    layer.intermediate = ScaledIfLong(layer.intermediate)
    return Case(case.net.eval(), [ids(), ids(20)], "net.encoder.layer.1.intermediate", free_axis=1)


def training_dropout():
    """It is exported in training mode, and then compared with the model in eval mode."""
    case, path = bert(), "net.encoder.layer.1.output.dropout"
    case.net.get_submodule(path).train()
    return dataclasses.replace(case, module=path, after_export=case.net.eval)


def training_batch_norm():
    """The other way round: the export is in eval mode, and the model is not."""
    case, path = resnet(), "layer2.0.bn2"
    return dataclasses.replace(case, module=path, after_export=case.net.get_submodule(path).train)


def changed_weights():
    case, path = albert(), "net.encoder.albert_layer_groups.0.albert_layers.0.ffn"
    weight = case.net.get_submodule(path).weight
    return dataclasses.replace(case, module=path, after_export=lambda: weight.data.mul_(1.05))


@torch.library.custom_op("bench::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x)


swish.register_fake(torch.empty_like)


class Swish(nn.Module):
    def forward(self, x):
        return swish(x)


def wrong_symbolic():
    """Both translations forget the factor."""
    case = vit()
    case.net.net.encoder.layer[1].intermediate.intermediate_act_fn = Swish().eval()
    path = "net.encoder.layer.1.intermediate.intermediate_act_fn"
    return dataclasses.replace(case, module=path)


def export(case, path, dynamo):
    first, axis = case.samples[0], case.free_axis
    if dynamo:
        op = onnxscript.opset18
        options = {
            "custom_translation_table": {swish._opoverload: lambda x: op.Mul(x, op.Sigmoid(x))}
        }
        if axis is not None:
            options["dynamic_shapes"] = [{axis: torch.export.Dim.AUTO}] + [None] * (len(first) - 1)
    else:
        torch.onnx.register_custom_op_symbolic(
            "bench::swish", lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)), 17
        )
        trains = any(module.training for module in case.net.modules())
        options = {"input_names": ["x"], "dynamic_axes": {"x": [axis]} if axis else None}
        if trains:
            options["training"] = torch.onnx.TrainingMode.PRESERVE
    return torch.onnx.export(case.net, first, path, dynamo=dynamo, verbose=False, **options)


def plain_error(case, path):
    """Of the last sample's output, by code that shares nothing with the product."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pairs = zip(session.get_inputs(), case.samples[-1], strict=False)
    got = session.run(None, {each.name: value.numpy() for each, value in pairs})[0]
    right = case.net(*case.samples[-1]).detach()
    return float((torch.from_numpy(got) - right).norm() / right.norm())


def by_pytorch(program, sample):
    """The first value that differs from the exported program's."""
    if program is None:
        return "does not take this exporter"
    try:
        for inner in (False, True):  # The inner values take minutes, so only if the outputs differ.
            infos = verify_onnx_program(program, sample, compare_intermediates=inner)
            if not (far := [info.name for info in infos if info.max_abs_diff > TOLERANCE]):
                return "no difference"
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error).splitlines()[0][:70]}"
    return f"first differs at `{far[0]}`"


def row(make, dynamo, folder, compare):
    torch.manual_seed(0)
    case, path = make(), folder / f"{make.__name__}_{'dynamo' if dynamo else 'script'}.onnx"
    program = export(case, path, dynamo)
    case.after_export()
    recordings = [bisect_trt.record(case.net, *sample) for sample in case.samples]
    result = bisect_trt.run(path, recordings, candidate="onnxruntime", no_journal=True)
    path.with_suffix(".txt").write_text(str(result))
    said = result.verdict
    for finding in result.findings:
        named = [finding.summary, *(node.scope for node in finding.nodes)]
        is_right = case.module and any(case.module in text for text in named)
        said = f"{'the module' if is_right else 'ELSEWHERE'}, {len(finding.nodes)} nodes"
        said += ", proven" if finding.proven else ", not proven"
        said += ", baked in" * any("baked" in remark for remark in finding.remarks)
    said = f"{plain_error(case, path):.1e} | {said}"
    exporter = "dynamo" if dynamo else "TorchScript"
    theirs = by_pytorch(program, case.samples[-1]) if compare else ""
    return f"| {make.__name__} | {exporter} | {said} | {theirs} |"


MISTAKES = (
    baked_length,
    traced_branch,
    training_dropout,
    training_batch_norm,
    changed_weights,
    wrong_symbolic,
)
HEALTHY = (resnet, mobilenet, bert, albert, vit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--ours-only", action="store_true", help="skip PyTorch's own check")
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    print("| Case | Exporter | True error | bisect-trt | torch.onnx.verification |")
    for make in (*MISTAKES, *HEALTHY):
        for dynamo in (False, True) if re.search(given.only, make.__name__) else ():
            print(row(make, dynamo, given.folder, not given.ours_only), flush=True)


if __name__ == "__main__":
    main()
