"""Find and prove the node at which an ONNX model goes wrong under TensorRT."""

__version__ = "0.1.0"
