"""One search algorithm a file. Each asks an oracle, and none imports an engine."""
