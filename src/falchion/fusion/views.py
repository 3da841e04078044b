"""Changes of shape. No kernel performs one: they are pushed out to the strides of the arrays."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from falchion.core.dtypes import U8
from falchion.core.fold import Fold
from falchion.core.problem import Copy
from falchion.core.tensor import Tensor, Workspace, dense_strides

Shape = tuple[int, ...]


class View(NamedTuple):
    kind: Literal["broadcast", "reshape", "permute", "pick", "part"]
    # The new shape, or the order of the axes. (0,) or (1,) picks the even or odd columns, or indexes axis 0.
    detail: tuple[int, ...]


# The views that lead from some shape to the GEMM's, where an element meets its accumulator.
Route = tuple[View, ...]


def half(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] // 2)


def prefixed(shape: Shape, view: View, route: Route) -> Route:
    """The route from `shape` that takes `view` first. Views are merged so that equal routes compare equal."""
    if route and route[0].kind == view.kind and view.kind not in ("pick", "part"):
        detail = route[0].detail
        if view.kind == "permute":
            detail = tuple(view.detail[axis] for axis in detail)
        view, route = View(view.kind, detail), route[1:]
    idle = view == (("permute", tuple(range(len(shape)))) if view.kind == "permute" else ("reshape", shape))
    return route if idle else (view, *route)


def then_reshaped(route: Route, shape: Shape) -> Route:
    """Reshapes in a row are merged, since strides may follow the two together and not the first."""
    return *route[: -1 if route and route[-1].kind == "reshape" else None], View("reshape", shape)


def shortest(shape: Shape, route: Route) -> Route:
    """Reshapes and permutes as one of each, if they can be. Then none merges axes that a later splits."""
    (view, _), *copied = strided_views(shape, route)
    if copied or not view.elements:
        return route
    order = sorted(range(len(view.shape)), key=lambda at: (view.shape[at] > 1, -view.strides[at]))
    factors = tuple([view.shape[at] for at in order])
    turn = View("permute", tuple(map(order.index, range(len(order)))))
    return prefixed(shape, View("reshape", factors), prefixed(factors, turn, ()))


def folded(shape: Shape, fold: Fold | None) -> tuple[Shape, Route]:
    """The GEMM's shape with its columns folded, and the route there. Any halves become a first axis."""
    if not fold:
        return shape, ()
    route: Route = (View("reshape", (*shape[:-1], *fold.columns)),)
    if fold.halves:
        axis = len(shape) - (fold.halves == "outer")
        route += (View("permute", (axis, *range(axis), *range(axis + 1, len(shape) + 2))),)
    return (*shape[:-1], fold.runs, fold.width), route


def part_routes(route: Route, parts: int) -> tuple[Route, ...]:
    """Onward to each half, if the route ends at two."""
    return (route,) if parts == 1 else tuple([(*route, View("part", (part,))) for part in range(parts)])


def stacked_route(route: Route) -> Route:
    """The same route for two arrays on a new first axis."""
    return tuple(
        [View(kind, (2, *x) if kind == "reshape" else (0, *[at + 1 for at in x])) for kind, x in route]
    )


def halved_route(shape: Shape, route: Route) -> Route | None:
    """The route for pairs along the last axis, or None if they are not pairs of the GEMM's columns."""
    shapes = [shape, *(view.detail for view in route if view.kind == "reshape")]
    orders = [view.detail for view in route if view.kind == "permute"]
    if any(not s or s[-1] % 2 for s in shapes) or any(order[-1] != len(order) - 1 for order in orders):
        return None
    return tuple(View("reshape", half(view.detail)) if view.kind == "reshape" else view for view in route)


def collapsed(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def reduced_route(shape: Shape, axes: Shape, route: Route) -> tuple[Shape, Route] | None:
    """The GEMM's axes that `axes` stand for, and the route from `collapsed(shape, axes)`.

    None if they make up only a part of one of the GEMM's axes.
    """
    views = []
    for view in route:
        if view.kind == "permute":
            axes = tuple(new for new, old in enumerate(view.detail) if old in axes)
            shape = tuple(shape[old] for old in view.detail)
            views.append(view)
            continue
        # Follow a tensor that repeats along the reduced axes. An empty one would have no strides to read.
        old, new = (tuple(extent or 2 for extent in s) for s in (shape, view.detail))
        probe = _dense(collapsed(old, axes)).broadcast_to(old)
        followed = probe.reshaped(new) if math.prod(old) == math.prod(new) else None
        if followed is None:
            return None
        axes = tuple(axis for axis, (extent, stride) in enumerate(followed.axes) if extent > 1 and not stride)
        shape = view.detail
        views.append(View("reshape", collapsed(shape, axes)))
    return tuple(sorted(axis - len(shape) for axis in axes)), tuple(views)


def follow(tensor: Tensor, route: Route, workspace: Workspace) -> tuple[Tensor, list[Copy]]:
    """The tensor at the end of the route, and the staging copies made where strides could not follow."""
    copies = []
    for kind, detail in route:
        if kind == "broadcast":
            tensor = tensor.broadcast_to(detail)
        elif kind == "permute":
            tensor = tensor.permuted(detail)
        elif kind == "part":
            tensor = tensor.sliced(0, detail[0], 1).with_axes(tensor.axes[1:])
        elif kind == "pick":
            *rows, (columns, stride) = tensor.axes
            offset = tensor.offset + detail[0] * stride * tensor.dtype.size
            tensor = replace(tensor, offset=offset).with_axes([*rows, (columns // 2, 2 * stride)])
        else:
            while (reshaped := tensor.reshaped(detail)) is None:
                staged = workspace.allocate(tensor.dtype, _staged_shape(tensor, detail))
                copies.append(Copy(replace(tensor, shape=staged.shape), staged))
                tensor = staged.broadcast_to(tensor.shape)
            tensor = reshaped
    return tensor, copies


def strided_views(shape: Shape, route: Route) -> tuple[tuple[Tensor, Shape], ...]:
    """A route taken backwards, as strided views, each with the shape of the dense array that it is a view of.

    The first has the GEMM's axes, and the last is a view of the array itself. Offsets count elements.
    """
    last, copies = follow(_dense(shape), route, Workspace())
    bases = [_dense(shape), *[copy.destination for copy in copies]]
    pairs = zip([*[copy.source for copy in copies], last], bases, strict=True)
    views = [(replace(view, offset=view.offset - base.offset), base.shape) for view, base in pairs]
    return tuple(reversed(views))


def steps_along(shape: Shape, route: Route) -> object:
    """Equal for two routes only if they bring the same elements to each place, whatever they broadcast."""
    return tuple(
        [
            (view.offset, *[stride * (extent > 1) for extent, stride in view.axes]) if view.elements else ()
            for view, _ in strided_views(shape, route)
        ]
    )


def coordinates(shape: Shape, axis: int, route: Route) -> Tensor | None:
    """A view at the route's end whose offsets are the positions along `axis`, if strides can give those."""
    strides = tuple([int(at == axis % len(shape)) for at in range(len(shape))])
    view, copies = follow(Tensor(0, U8, shape, strides), route, Workspace())
    return None if copies else view


def _staged_shape(tensor: Tensor, new_shape: Shape) -> Shape:
    """Axes along which the tensor repeats are left out of its staging buffer, wherever the reshape allows."""
    shape = tensor.shape
    for axis, stride in enumerate(tensor.strides):
        smaller = collapsed(shape, (axis,))
        if not stride and _dense(smaller).broadcast_to(tensor.shape).reshaped(new_shape):
            shape = smaller
    return shape


def _dense(shape: Shape) -> Tensor:
    return Tensor(0, U8, shape, dense_strides(shape))
