"""Chooses a config for a problem, from records of measurements or else from a model of the GPU."""

from falchion.tuner.search import Choice, candidates, choose, title

__all__ = ["Choice", "candidates", "choose", "title"]
