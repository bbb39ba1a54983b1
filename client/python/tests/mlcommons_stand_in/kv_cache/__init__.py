"""A stand-in for the MLCommons KV-cache benchmark, which no package registry has.

It has the real one's module names, flags and result format, and its blind spots: a read that raises
is a hit, a write that raises is dropped, and nobody looks at the bytes. It is stricter about what a
back end returns.
"""
