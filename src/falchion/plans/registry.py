"""`get_option_registry`. There is no list of kernels, so each query builds a plan to find out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from falchion.core.errors import ArgumentTypeError, ConfigError
from falchion.plans.enums import OpcodeClass
from falchion.plans.environment import device_cc
from falchion.plans.gemm import Gemm


@dataclass(frozen=True)
class ArchOptions:
    """Which GEMMs can run on a GPU of `target_cc`, in the kernel families up to `cc`."""

    target_cc: int
    cc: int

    def opclass_supports_combination(
        self,
        op_class: Any,
        datatype_comb: Sequence[Any],
        layout_comb: Sequence[Any],
        math_operation: Any = None,
    ) -> bool:
        """The types are A's, B's and the accumulator's, and the layouts A's and B's."""
        a, b, accumulator = datatype_comb
        try:
            plan = Gemm(
                element_A=a,
                element_B=b,
                element_accumulator=accumulator,
                layout_A=layout_comb[0],
                layout_B=layout_comb[1],
                cc=self.target_cc,
                kernel_cc=self.cc,
            )
            plan.math_operation, plan.opclass = math_operation, op_class
        except (ArgumentTypeError, ConfigError):
            return False
        return True

    def supporting_opclasses(
        self,
        element_a: Any,
        element_b: Any,
        element_accumulator: Any,
        layout_a: Any,
        layout_b: Any,
        math_operation: Any = None,
    ) -> set[OpcodeClass]:
        question = (element_a, element_b, element_accumulator), (layout_a, layout_b), math_operation
        return {opclass for opclass in OpcodeClass if self.opclass_supports_combination(opclass, *question)}


@dataclass(frozen=True)
class OptionRegistry:
    target_cc: int

    def options_for_cc(self, cc: int) -> ArchOptions:
        return ArchOptions(self.target_cc, cc)


def get_option_registry() -> OptionRegistry:
    return OptionRegistry(device_cc())
