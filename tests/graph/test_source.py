import pytest
from onnx import helper

from bisect_trt.graph.source import scope_of, source_of


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/encoder/layer.3/Relu", "encoder.layer.3"),
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1"),
        ("/features/features.1/block/block.0/block.0.2/Relu", "features.1.block.0.2"),
        (
            "/blocks.2/layers.0/layers/MBconv/proj/proj.1/Conv",
            "blocks.2.layers.0.layers.MBconv.proj.1",
        ),
        ("/0/0.1/Conv", "0.1"),
        ("/head/head.fc/Gemm", "head.head.fc"),
        ("/Relu", ""),
        ("relu_3", ""),
    ],
)
def test_the_module_is_read_from_the_older_exporters_node_name(name, module):
    assert scope_of(helper.make_node("Relu", ["x"], ["y"], name)) == module


def test_the_source_is_the_innermost_line_outside_pytorch():
    node = helper.make_node("Relu", ["x"], ["y"])
    trace = 'File "net.py", line 40, in forward\nFile "/lib/torch/nn/linear.py", line 9, in forward'
    node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    assert source_of(node) == "net.py:40"
