"""Turns a Problem and a Config into kernel source, parameter blocks and launches."""

from falchion.codegen.lowering import lower

__all__ = ["lower"]
