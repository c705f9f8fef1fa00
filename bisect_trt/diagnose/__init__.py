"""From a model and its inputs to findings. `steps.py` holds the outline."""
