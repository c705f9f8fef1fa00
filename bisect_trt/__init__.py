"""Find and prove the node at which an ONNX model goes wrong under TensorRT."""

__version__ = "0.1.0"
# The command line and the findings format are the interface. Every module here is internal.
__all__ = ["__version__"]
