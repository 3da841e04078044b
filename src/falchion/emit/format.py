"""What `operation.json` is made of. Every later release must open it: to change it, add a version."""

from falchion.plans.enums import MathOperation, OpcodeClass, Swizzle

FORMAT, VERSION = "falchion export", 1
# The options that are members of enums, which are stored by name.
ENUM_OPTIONS = {"opclass": OpcodeClass, "math_operation": MathOperation, "swizzle": Swizzle}
# What a visitor may take from the parameters that every `run` has.
COMMON_INPUTS = ("alpha", "beta", "C")
