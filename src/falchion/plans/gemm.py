"""The plan for a matrix product."""

from typing import Any

from falchion import fusion, ops


def _linear(accum: Any, alpha: Any, beta: Any, C: Any) -> Any:
    return alpha * accum + beta * fusion.unless_zero(beta, C)


class Gemm:
    def __init__(self, *, alpha: float = 1.0, beta: float = 0.0, element: Any, layout: Any) -> None:
        self.alpha, self.beta, self.element, self.layout = alpha, beta, element, layout

    def run(self, A: Any, B: Any, C: Any, D: Any) -> None:
        args = {"alpha": self.alpha, "beta": self.beta, "C": C}
        ops.matmul(A, B, out=D, out_dtype=self.element, epilogue=_linear, args=args)
