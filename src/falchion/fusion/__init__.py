"""Traces an epilogue or a prologue into a `Graph`, which becomes C++ or is evaluated with NumPy."""

from falchion.fusion.evaluation import convert, evaluate
from falchion.fusion.fingerprints import fingerprint
from falchion.fusion.functions import unless_zero
from falchion.fusion.operations import cpp_expression
from falchion.fusion.reuse import trace
from falchion.fusion.tracer import ScalarArgument, Trace

__all__ = [
    "ScalarArgument",
    "Trace",
    "convert",
    "cpp_expression",
    "evaluate",
    "fingerprint",
    "trace",
    "unless_zero",
]
