"""The one primitive: an experiment with its expected values, profiles and repeats."""
