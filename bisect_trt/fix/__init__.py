"""Turns findings into a model that works, and shows that it does."""
