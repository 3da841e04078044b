"""Dense staging copies of the host arrays that the device cannot use where they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from falchion.arrays import Layout
from falchion.core.errors import ArgumentError
from falchion.core.problem import Problem, ProblemList, problems_in
from falchion.core.quantisation import Quantisation
from falchion.core.tensor import Tensor
from falchion.devices.base import Prepared
from falchion.devices.cuda.memory import get_pool


class StagingCopy:
    """Keeps the array's order of axes and its broadcasts, so that a dense array needs no packing."""

    def __init__(self, original: Layout) -> None:
        stored = [axis for axis, extent in enumerate(original.shape) if extent > 1 and original.strides[axis]]
        stored.sort(key=lambda axis: -abs(original.strides[axis]))
        shape = tuple(original.shape[axis] for axis in stored)
        # The original's elements, each once, in the order in which the copy holds them.
        self.elements = original._replace(shape=shape, strides=tuple(original.strides[a] for a in stored))
        dense = dict(zip(stored, Layout.dense(original.dtype, shape).strides, strict=True))
        strides = tuple(dense.get(axis, 0) for axis in range(len(original.shape)))
        self.layout = Layout(original.dtype, original.shape, strides, encoding=original.encoding)

    def buffer(self, view: np.ndarray[Any, Any], may_share: bool) -> np.ndarray[Any, Any]:
        """Host memory that is laid out as the copy is: `view` itself where that will do."""
        if may_share and view.flags.c_contiguous and view.dtype.isnative:
            return view
        return np.empty(view.shape, view.dtype.newbyteorder("="))


def _gates(problem: Problem | ProblemList | Quantisation) -> dict[int, set[int]]:
    """The slots that are not read while all of some scalars are zero, and those scalars' positions."""
    if not isinstance(problem, Problem):
        return {}
    nodes = problem.epilogue.graph.nodes
    gates: dict[int, set[int]] = {}
    always_read = {copy.source.slot for copy in problem.copies_before} | problem.slots_read_apart
    for node in nodes:
        if node.op == "input":
            slot = problem.epilogue.inputs[node.detail].slot
            if node.args and nodes[node.args[0]].op == "scalar":
                gates.setdefault(slot, set()).add(nodes[node.args[0]].detail)
            else:
                always_read.add(slot)
    return {slot: positions for slot, positions in gates.items() if slot not in always_read}


class Staged:
    """Copies the inputs in, runs `prepared` on the staging copies, and copies the outputs back."""

    def __init__(
        self,
        prepared: Prepared,
        problem: Problem | ProblemList | Quantisation,
        copies: Mapping[int, StagingCopy],
        first_output: int,
        gpu: int | None,
    ) -> None:
        self.workspace_bytes = prepared.workspace_bytes
        self._prepared, self._copies, self._gates = prepared, copies, _gates(problem)
        bound = () if isinstance(problem, Quantisation) else problems_in(problem)[0].bound
        states = {x.value.slot for x in bound if isinstance(x.value, Tensor) and x.writable}
        self._outputs = [slot for slot in copies if slot >= first_output or slot in states]
        self._inputs = [slot for slot in copies if slot < first_output]
        self._pool = None if gpu is None else get_pool(gpu)

    def __call__(self, pointers: Sequence[int], scalars: Sequence[float], stream: int) -> None:
        # The user's memory may be pinned, and so be read late: share it only with a call that waits.
        may_share = self._pool is not None and bool(self._outputs)
        views = {slot: copy.elements.view(pointers[slot]) for slot, copy in self._copies.items()}
        buffers = {slot: copy.buffer(views[slot], may_share) for slot, copy in self._copies.items()}
        read = [s for s in self._inputs if s not in self._gates or any(scalars[p] for p in self._gates[s])]
        for slot in read:
            if buffers[slot] is not views[slot]:
                np.copyto(buffers[slot], views[slot])
        addresses = {slot: buffer.ctypes.data for slot, buffer in buffers.items()}
        if self._pool is None:
            self._prepared([addresses.get(slot, p) for slot, p in enumerate(pointers)], scalars, stream)
        else:
            self._run_on_gpu(pointers, scalars, stream, addresses, read)
        for slot in self._outputs:
            if buffers[slot] is not views[slot]:
                np.copyto(views[slot], buffers[slot])

    def _run_on_gpu(
        self,
        pointers: Sequence[int],
        scalars: Sequence[float],
        stream: int,
        host: dict[int, int],
        read: list[int],
    ) -> None:
        pool = self._pool
        assert pool is not None
        if pool.context.is_capturing(stream):
            raise ArgumentError("a host array was given while a CUDA graph is captured; expected GPU arrays")
        sizes = {slot: copy.elements.nbytes for slot, copy in self._copies.items()}
        addresses: dict[int, int] = {}
        try:
            for slot, size in sizes.items():
                addresses[slot] = pool.allocate(size, stream)
            for slot in read:
                pool.upload(addresses[slot], host[slot], sizes[slot], stream)
            self._prepared([addresses.get(slot, p) for slot, p in enumerate(pointers)], scalars, stream)
            for slot in self._outputs:
                pool.download(host[slot], addresses[slot], sizes[slot], stream)
        finally:
            for address in addresses.values():
                pool.free(address, stream)
        if self._outputs:
            pool.context.synchronize(stream)
