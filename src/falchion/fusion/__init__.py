"""Traces an epilogue or a prologue into a `Graph`, which becomes C++ or is evaluated with NumPy."""

from falchion.fusion.evaluation import convert as convert
from falchion.fusion.evaluation import evaluate as evaluate
from falchion.fusion.fingerprints import fingerprint as fingerprint
from falchion.fusion.functions import unless_zero as unless_zero
from falchion.fusion.reuse import trace as trace
from falchion.fusion.tracer import ScalarArgument as ScalarArgument
from falchion.fusion.tracer import Trace as Trace
