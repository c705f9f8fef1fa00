"""Many runs, as for a model zoo under a new TensorRT."""
