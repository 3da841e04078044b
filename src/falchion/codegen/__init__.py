"""Turns a lowered problem and a Config into kernel source, parameter blocks and launches."""

from falchion.codegen.sequence import generate

__all__ = ["generate"]
