"""Code that runs under the candidate's interpreter, which may be on another machine.

That interpreter has NumPy and its engine, and we bring Polygraphy. This folder stays valid on
Python 3.8, and imports nothing else of bisect-trt but `scratch`, which is sent along with it.
"""
