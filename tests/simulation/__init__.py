"""A simulated fusing engine with planted faults. It shares no logic with the search."""
