"""Code that runs inside a worker process.

A worker may run under another interpreter (`--python`), so this folder imports nothing else of
bisect-trt, needs only NumPy and its engine's packages, and stays valid on Python 3.8.
"""
