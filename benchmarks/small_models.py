"""Five real architectures, cut down to a few MB, for benchmarks that diagnose each many times.

    python -m benchmarks.small_models FOLDER

Needs torch and transformers. Weights are seeded and random.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from benchmarks.zoo import settle

NAMES = ("cnn", "transformer", "detector", "segmenter", "quantised")
IMAGE = (1, 3, 128, 128)
_BLOCKS = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}


def _detections(result):
    scores, picks = result.logits[0].sigmoid().flatten().topk(50)
    classes = result.logits.shape[-1]
    return scores, picks % classes, result.pred_boxes[0][picks // classes]


def _architecture(name, t):
    """The module, and what is done with its result."""
    eager = {"attn_implementation": "eager"}
    mobile = t.MobileNetV2Config(depth_multiplier=0.5, num_labels=21, initializer_range=0.2)
    if name == "cnn":
        return t.MobileNetV2ForImageClassification(mobile), lambda result: result.logits
    if name == "segmenter":
        mobile.output_stride = 8
        return t.MobileNetV2ForSemanticSegmentation(mobile), lambda result: result.logits.argmax(1)
    if name == "detector":
        widths = {"hidden_sizes": [32, 64, 128, 256], "depths": [1] * 4, "embedding_size": 32}
        config = t.DetrConfig(
            backbone_config=t.ResNetConfig(out_features=["stage4"], **widths),
            **{"d_model": 128, "encoder_layers": 2, "decoder_layers": 2, "init_std": 0.1},
            **{"encoder_ffn_dim": 256, "decoder_ffn_dim": 256, "num_labels": 20, **eager},
        )
        return t.DetrForObjectDetection(config), _detections
    shared = {**_BLOCKS, "num_hidden_layers": 4, "initializer_range": 0.08, **eager}
    if name == "transformer":
        return t.BertModel(
            t.BertConfig(vocab_size=2000, **shared)
        ), lambda result: result.last_hidden_state
    config = t.ViTConfig(image_size=IMAGE[-1], num_labels=100, **shared)
    return t.ViTForImageClassification(config), lambda result: result.logits


def export(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    model, finish = _architecture(name, transformers)

    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return finish(self.model(x))

    x = torch.randint(0, 2000, (2, 32)) if name == "transformer" else torch.randn(IMAGE)
    settle(torch, module := Whole(), {"x": x})
    path = Path(folder, f"{name}.onnx")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (x,), path, input_names=["x"], opset_version=18, dynamo=False
        )
    np.save(path.with_suffix(".npy"), x.numpy())
    if name == "quantised":
        onnx.save(with_int8_products(onnx.load(path), {"x": x.numpy()}), path)


def values_of(model, feeds, names):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    present = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in set(names) - present)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip(names, session.run(list(names), feeds), strict=True))


def with_int8_products(model, feeds):
    """A quantise pair on both operands of each MatMul with a weight, scaled to their peak."""
    graph = model.graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    products = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    values = {**weights, **values_of(model, feeds, list({node.input[0] for node in products}))}
    graph.initializer.append(numpy_helper.from_array(np.int8(0), "zero"))
    nodes, done = [], set()
    for node in graph.node:
        for slot, name in enumerate(node.input if node in products else ()):
            if name not in done:
                done.add(name)
                scale = np.float32(np.abs(values[name]).max() / 127)
                graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
                for op_type, source, made in (("Quantize", "", "/q"), ("Dequantize", "/q", "/dq")):
                    read = [name + source, f"{name}/scale", "zero"]
                    nodes.append(
                        helper.make_node(f"{op_type}Linear", read, [name + made], name + made)
                    )
            node.input[slot] = f"{name}/dq"
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for chosen in NAMES:
        export(chosen, sys.argv[1])
