"""The module path that stored pickles of plans name. See `linear_combination`."""

from falchion.plans.linear_combination import ACTIVATIONS, Function, with_rank
from falchion.plans.linear_combination import LinearCombination as Linear

__all__ = ["ACTIVATIONS", "Function", "Linear", "with_rank"]
