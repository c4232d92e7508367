"""Fused sums of any formula over pairs of points.

`tracing` turns a torch function into a `graph` of numbers, and a `program` says how to sum it. The
derivative of a program is another program. `op` runs one: through the interpreter on the CPU, and
as a generated kernel on a card.
"""
