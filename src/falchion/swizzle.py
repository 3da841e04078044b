"""The values of `plan.swizzling_functor`: the order in which tiles are computed, or stream-K."""

from falchion.plans.options import Swizzle

__all__ = [
    "HorizontalSwizzle",
    "IdentitySwizzle1",
    "IdentitySwizzle2",
    "IdentitySwizzle4",
    "IdentitySwizzle8",
    "StridedDgradHorizontalSwizzle",
    "StridedDgradIdentitySwizzle1",
    "StridedDgradIdentitySwizzle4",
    "ThreadblockSwizzleStreamK",
    "get_swizzling_functors",
]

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
