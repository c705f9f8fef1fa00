"""Rounding, the noise envelope, comparison and the symptom. Knows only arrays."""
