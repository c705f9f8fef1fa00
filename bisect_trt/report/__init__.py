"""Draws findings. Needs no model and no engine."""
