"""What messages call a call's arrays and functions."""

from typing import Any

from falchion.ops.composite import PARTS


class Names:
    """The public functions' own. A front end whose parameters have other names passes a subclass."""

    def argument(self, name: str) -> str:
        return name if name in PARTS else f"args[{name!r}]"

    def output(self, index: int, count: int) -> str:
        return indexed("out", index, count)

    def prologue(self, side: int) -> str:
        return f"prologue_{'ab'[side]}"

    def entry(self, key: Any) -> str:
        """For a key of `args`, which may wrap its name: a plan's bound value, or one GEMM's in a list."""
        name = self.entry(key.name) if hasattr(key, "name") else self.argument(key)
        return f"{name}[{key.gemm}]" if hasattr(key, "gemm") else name


FUNCTION_NAMES = Names()


def indexed(keyword: str, index: int, count: int) -> str:
    return keyword if count == 1 else f"{keyword}[{index}]"
