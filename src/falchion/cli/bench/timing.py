"""The timer, under the name that the manual gives it."""

from falchion.torch.timing import Rotating, time_alternating

__all__ = ["Rotating", "time_alternating"]
