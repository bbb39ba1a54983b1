"""A stand-in for version 3.0 of the MLCommons KV-cache benchmark, which is not on PyPI.

It has the real one's module names, flags and result format, and its blind spots: a read that raises
is a hit, a write that raises is dropped, nobody looks at the bytes, and a write that demotes an
entry is not timed. Like the real one it has a large RAM tier of its own, lets two threads write one
key, and leaves threads running when it returns. It is stricter about what a back end returns.
"""
