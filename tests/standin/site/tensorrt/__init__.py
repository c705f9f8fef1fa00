"""A stand-in for classic TensorRT's Python module, which computes with ONNX Runtime on the CPU.

It offers a part of the API, and nothing that the chosen release lacks, going by the bindings and
headers in NVIDIA's release branches. It has none of TensorRT's kernels, and so none of its bugs.
"""

from . import _builder, _enums, _logger, _network, _runtime, _tactics
from ._release import VERSION as __version__  # noqa: F401

for _module in (_enums, _logger, _network, _tactics, _builder, _runtime):
    globals().update({name: getattr(_module, name) for name in _module.__all__})
