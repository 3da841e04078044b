"""The values of `plan.swizzling_functor`: the order in which tiles are computed, or stream-K."""

from falchion.plans.enums import Swizzle

__all__ = ["get_swizzling_functors"]
__all__ += Swizzle.__members__

IdentitySwizzle1 = Swizzle.IdentitySwizzle1
IdentitySwizzle2 = Swizzle.IdentitySwizzle2
IdentitySwizzle4 = Swizzle.IdentitySwizzle4
IdentitySwizzle8 = Swizzle.IdentitySwizzle8
HorizontalSwizzle = Swizzle.HorizontalSwizzle
ThreadblockSwizzleStreamK = Swizzle.ThreadblockSwizzleStreamK
StridedDgradIdentitySwizzle1 = Swizzle.StridedDgradIdentitySwizzle1
StridedDgradIdentitySwizzle4 = Swizzle.StridedDgradIdentitySwizzle4
StridedDgradHorizontalSwizzle = Swizzle.StridedDgradHorizontalSwizzle


def get_swizzling_functors() -> list[Swizzle]:
    return list(Swizzle)
