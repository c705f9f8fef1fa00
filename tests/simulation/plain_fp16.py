"""A conversion to FP16 with no safeguard, to set ours beside."""

from pathlib import Path

import onnx

from bisect_trt.conversion.study import whole
from bisect_trt.core.experiment import BuildConfig
from bisect_trt.graph import precision
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.noise import PRODUCTS


def converted(model, sums=False):
    """Every node in FP16, as `run --fp16` does it. With `sums`, every product adds up in FP32."""
    graph = Graph(onnx.ModelProto.FromString(model.SerializeToString()), Path())
    wanted = precision.node_types(graph, whole(graph, BuildConfig("fp16")))
    products = [n.name for n in graph.nodes if sums and n.op_type in PRODUCTS and n.name in wanted]
    wanted |= dict.fromkeys(products, onnx.TensorProto.FLOAT)
    result = onnx.ModelProto.FromString(graph.model.SerializeToString())
    summed = dict.fromkeys(products, onnx.TensorProto.FLOAT16)
    precision.retype(result, graph, wanted, precision.weight_converter(graph, None), summed)
    return result
