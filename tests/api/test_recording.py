"""`record` on real PyTorch modules and both exporters. Skipped where PyTorch is not installed."""

import subprocess
import sys

import numpy as np
import pytest

import bisect_trt
from tests.support import environment


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def net(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
            self.act = nn.ReLU(inplace=True)

        def forward(self, x):
            return self.act(self.act(self.norm(self.conv(x))) - x), x.mean(1)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(6, 3)

        def forward(self, x, unused=None):
            for block in self.blocks:
                x, _ = block(x)
            return self.head(x)

    torch.manual_seed(0)
    net = Net()
    net(torch.randn(8, 4, 6, 6))
    return net.eval()


def test_it_keeps_each_call_and_item_as_it_was_then_and_leaves_no_hook(torch, net):
    x = torch.randn(2, 4, 6, 6)
    recording = bisect_trt.record(net, x, unused=7)
    steps = ["conv", "norm", "act", "act#2(0)", "act#2"]
    first = [*(f"module:blocks.0.{step}" for step in steps), "module:blocks.0[0]"]
    assert list(recording)[:8] == ["input:x", "input:unused", *first]
    assert recording["module:blocks.0.norm"].min() < 0  # The Relu then worked in place.
    np.testing.assert_array_equal(recording["output:0"], net(x).detach())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_folded_norm_agrees_until_it_is_changed(torch, net, tmp_path, dynamo):
    pytest.importorskip("onnxscript")
    x, path = torch.randn(2, 4, 6, 6), tmp_path / "m.onnx"
    torch.onnx.export(net, (x,), path, dynamo=dynamo)

    def run():
        return bisect_trt.run(path, bisect_trt.record(net, x, 7), candidate="onnxruntime")

    assert run().verdict == "agree"
    net.blocks[1].norm.running_mean += 0.5
    (finding,) = run().findings
    assert finding.proven and "blocks.1." in finding.summary
    assert finding.nodes[0].op_type == "Conv" and len(finding.nodes) <= 2


def test_pytorch_is_imported_by_the_call_alone():
    code = "import sys, bisect_trt as b; b.record, b.run; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True)
    assert done.stdout.strip() == b"False"
