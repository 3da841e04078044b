"""Turns a lowered problem and a Config into kernel source, parameter blocks and launches."""

from falchion.codegen.sequence import generate, prologue_program

__all__ = ["generate", "prologue_program"]
