"""The reference: ONNX Runtime's kernels, run one node at a time.

No optimiser ever sees two nodes together, only live tensors are in memory, and rounding can be
emulated between any two nodes.
"""
