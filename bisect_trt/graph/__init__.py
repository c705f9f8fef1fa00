"""Load, index, cut and rewrite ONNX graphs."""
