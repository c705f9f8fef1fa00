"""The types that all layers share: a request, an experiment with its outcome, and findings."""
