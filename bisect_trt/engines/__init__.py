"""Workers, the oracle, and one adapter an engine: the only place that imports an engine."""
