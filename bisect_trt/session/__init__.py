"""One run, from flags to findings: loading, starting the engines, and `doctor`."""
