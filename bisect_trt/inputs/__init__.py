"""Tensor files, shape specifications and random data."""
