"""What the cuda device asks of the driver, seen by a fake one. Each scenario has a process to itself."""

import contextlib
import copy
import ctypes
import io
import itertools
import logging.handlers
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from fake_driver import CONTEXT, GREEN_CONTEXT, MEMORY_POOLS_SUPPORTED, FakeDriver
from helpers import Buffer, Interface, Strided, place

import falchion as fl
from falchion import fusion
from falchion.cli import main
from falchion.codegen.headers import PACKAGED
from falchion.core.tensor import WORKSPACE
from falchion.devices import get_device
from falchion.devices.cuda import launch as cuda_launch
from falchion.devices.cuda import nvrtc, timing
from falchion.devices.cuda.context import get_context
from falchion.tuner import records, rig

A, B = np.ones((256, 512), np.float16), np.ones((512, 64), np.float16)
CONFIG = fl.Config(family="sm90", tile=(64, 64, 64), cluster=(2, 1), split_k=1, stream_k=False, swap=False)
SPLIT = replace(CONFIG, split_k=4)
CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6


def arrays(device="cuda"):
    return place(A, device), place(B, device), Strided(device, (256, 64), np.float16).array


def word(address):
    return ctypes.c_uint64.from_address(address).value


def launches_follow_their_arrays_and_streams(driver):
    for stream in [0, 64, 64, 0]:
        a, b, out = views = arrays()
        fl.matmul(a, b, out=out, config=CONFIG, stream=stream)
        (planned,) = fl.explain(fl.matmul, a, b, out=out, config=CONFIG).program.launches
        launch = driver.launches[-1]
        assert (launch.sides, launch.stream) == ((planned.blocks, 1, 1, planned.threads, 1, 1), stream)
        assert launch.shared == planned.shared_bytes > 48 * 1024
        assert launch.attributes == {CLUSTER_DIMENSION: (2, 1, 1), PROGRAMMATIC_SERIALIZATION: (1, 0, 0)}
        for at, member in planned.params.pointers + planned.params.maps:
            if member.tensor.elements:
                assert word(launch.block + at) == views[member.tensor.slot].address
        # Only the maps of small tensors, here all but a's, lose the faulty bit.
        kept = {m.tensor.slot for at, m in planned.params.maps if word(launch.block + at + 8) >> 21 & 1}
        assert kept == {0}
    assert (len({launch.block for launch in driver.launches}), fl.stats().launches) == (1, 4)
    thread = threading.Thread(target=lambda: fl.matmul(a, b, out=out, config=CONFIG))
    thread.start()
    thread.join()
    assert driver.launches[4].context == CONTEXT
    fl.reload()
    fl.matmul(a, b, out=out, config=CONFIG)
    assert driver.modules == 1


def every_kernel_of_a_call_moves_to_its_stream(driver):
    a, b, out = arrays()
    streams = [0, 2**46 + 64, 64, 0]
    for stream in streams:
        fl.matmul(a, b, out=out, config=SPLIT, stream=stream)
    assert [launch.stream for launch in driver.launches] == [x for x in streams for _ in range(2)]


def launches_use_the_same_default_stream_as_the_bindings(driver):
    os.environ["CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM"] = "1"
    fl.matmul(A, B, device="cuda", config=CONFIG)
    per_thread = cuda.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
    assert driver.resolved_with["cuLaunchKernelEx"] == per_thread
    assert driver.resolved_with["cuStreamSynchronize"] == per_thread


def a_refused_launch_is_named_and_not_counted(driver):
    a, b, out = arrays()
    driver.launch_status = 700
    with pytest.raises(fl.KernelError, match="CUDA_ERROR_ILLEGAL_ADDRESS, 700, while launching a kernel"):
        fl.matmul(a, b, out=out, config=CONFIG)
    assert (fl.stats().launches, driver.thread.contexts) == (0, [])


def im2col_maps_are_encoded_width_first(driver):
    x, w = (place(np.ones(shape, np.float16), "cuda") for shape in ((2, 9, 12, 24), (8, 3, 2, 24)))
    fl.conv2d(x, w, stride=(1, 2), padding=((1, 1), (3, 0)), config=CONFIG)
    # Across, the 7 patches start at -3 to 9, and the last pixel is 11.
    assert driver.im2col_maps == [((24, 12, 9, 2), (-3, -1), (-2, -1), 64, 64, (1, 2, 1, 1))]


def arrays_run_on_their_own_gpu_and_the_context_is_restored(driver):
    a, b, _ = arrays("cuda:1")
    for contexts in [[], [CONTEXT], [CONTEXT + 1]]:
        driver.thread.contexts = contexts.copy()
        result = fl.matmul(Interface(a), b, config=CONFIG)
        assert (driver.launches[-1].gpu, result.__dlpack_device__()[1]) == (1, 1)
        assert (driver.thread.contexts, driver.thread.capture_mode) == (contexts, 0)
    with pytest.raises(fl.ArgumentError, match="a is on cuda:1 and b is on cuda:0"):
        fl.matmul(a, place(B, "cuda:0"))
    with pytest.raises(fl.ArgumentError, match="device is 'cuda:0', but a is on cuda:1"):
        fl.matmul(a, b, device="cuda:0")


def a_first_call_can_be_captured(driver):
    a, b, _ = arrays()
    driver.capturing.add(64)
    fl.matmul(a, b, config=fl.Config(stream_k=True), stream=64)
    assert {launch.stream for launch in driver.launches} == {64} and not driver.waits
    with pytest.raises(fl.ArgumentError, match="host array"):
        fl.matmul(A, b, config=CONFIG, stream=64)


def borrowed_arrays_are_waited_for_and_outlive_the_kernel(driver):
    a, b, _ = arrays()
    a, b = Interface(a, stream=64), Interface(b, stream=80)
    driver.idle.clear()
    try:
        result, borrowed = fl.matmul(a, b, config=CONFIG), weakref.ref(a)
        del a
        result.__dlpack__(stream=96)
        assert borrowed() is not None
    finally:
        driver.idle.set()
    assert (driver.launches[-1].stream, driver.waits) == (64, [(80, 64), (64, 80), (64, 96)])
    get_context(0)._waiter.shutdown()
    address = result.__cuda_array_interface__["data"][0]
    assert borrowed() is None and address in driver.memory
    del result
    assert address not in driver.memory


def host_arrays_are_staged_sparingly(driver):
    def scaled(accum, beta, c):
        return accum + beta * fusion.unless_zero(beta, c)

    c = np.broadcast_to(B[0], (256, 64))
    for beta, sizes in [(0.0, [A.nbytes, B.nbytes]), (1.0, [A.nbytes, B.nbytes, B[0].nbytes])]:
        driver.uploads.clear()
        fl.matmul(A, B, epilogue=scaled, args={"beta": beta, "c": c}, config=CONFIG, stream=64)
        assert driver.uploads == sizes and not driver.memory
    assert driver.synchronized == [64, 64]


def a_child_of_a_process_that_has_called_is_told_to_spawn(driver):
    fl.matmul(A, B, config=CONFIG)
    if not os.fork():
        try:
            fl.matmul(A, B, config=CONFIG)
        except fl.DeviceError as error:
            os._exit("spawn" not in str(error))
        os._exit(1)
    assert os.wait()[1] == 0


def addresses_that_return_are_restored_with_the_new_stream_and_scalars(driver):
    sets, rng = [arrays() for _ in range(3)], np.random.default_rng(0)
    cuda_launch._MOST_SNAPSHOTS = 8  # Fewer than there are cases, so that they are also dropped.
    for step in range(60):
        a, b, out = views = [sets[rng.integers(2)][0], sets[0][1], sets[rng.integers(3)][2]]
        keywords = {"out": out, "config": CONFIG, "epilogue": lambda z, s: z * s, "args": {"s": step + 0.5}}
        fl.matmul(a, b, stream=(stream := 64 * (step % 20 > 14)), **keywords)
        (planned,), launch = fl.explain(fl.matmul, a, b, **keywords).program.launches, driver.launches[-1]
        ((at, _),) = planned.params.scalars
        assert (launch.stream, ctypes.c_float.from_address(launch.block + at).value) == (stream, step + 0.5)
        for at, member in planned.params.pointers + planned.params.maps:
            assert not member.tensor.elements or word(launch.block + at) == views[member.tensor.slot].address
    assert 0 < len(cuda_launch._snapshots) <= 8


def long_list():
    """a, b and out, of too many GEMMs for their table to fit in the parameters."""
    return list(zip(*(arrays() for _ in range(33)), strict=True))


def each_capture_of_a_list_keeps_its_own_table(driver):
    driver.capturing.add(64)
    calls = [long_list() for _ in range(2)]
    for a, b, out in calls:
        fl.grouped_matmul(a, b, out=out, config=CONFIG, stream=64)
    (planned,) = fl.explain(fl.grouped_matmul, a, b, out=out, config=CONFIG).program.launches
    assert [launch.sides[0] for launch in driver.launches] == [planned.blocks] * 2
    for call, table in zip(calls, driver.captured_sources, strict=True):
        views = [view for side in call for view in side]
        found = {member.tensor.slot: word(table + at) for at, member in planned.table.contents.maps}
        assert found == {slot: view.address for slot, view in enumerate(views)}


def one_copy_brings_every_table_of_a_list(driver):
    a, b, out = long_list()
    a = [place(A, "cuda", shift=1) for _ in a]
    launches = fl.explain(fl.grouped_matmul, a, b, out=out, config=CONFIG).program.launches
    driver.capturing.add(64)
    fl.grouped_matmul(a, b, out=out, config=CONFIG, stream=64)
    (source,), (realign, gemm) = driver.captured_sources, (launch.table for launch in launches)
    assert a[0].address in [word(source + at) for at, _ in realign.contents.pointers]
    source += gemm.place.offset - realign.place.offset
    assert {b[0].address, b[-1].address} <= {word(source + at) for at, _ in gemm.contents.maps}


def candidates_are_timed_in_turn_on_more_input_than_l2_holds(driver):
    records.folder = lambda: driver.folder / "records"
    driver.microseconds = lambda launch: 8.0 if CLUSTER_DIMENSION in launch.attributes else 10.0
    a, b = place(np.ones((4096, 2048), np.float16), "cuda"), place(np.ones((2048, 64), np.float16), "cuda")
    keywords = {"config": replace(CONFIG, cluster=None, schedule="cooperative")}
    stream = 64

    driver.capturing.add(stream)
    with fl.tuning() as results:
        fl.matmul(a, b, stream=stream, **keywords)
        assert not results and not driver.replays
        with pytest.raises(fl.ArgumentError, match="captured"):
            fl.tune(fl.matmul, a, b, stream=stream, **keywords)
        driver.capturing.clear()
        held = set(driver.memory)
        d = fl.matmul(a, b, stream=stream, **keywords)

    (result,) = results
    times = {config.cluster: taken for config, taken in result.microseconds.items()}
    assert times == pytest.approx({(1, 1): 10, (2, 1): 8}, rel=1e-4) and result.config.cluster == (2, 1)
    assert CLUSTER_DIMENSION in driver.launches[-1].attributes
    clustered = [CLUSTER_DIMENSION in replay[0].attributes for replay in driver.replays[-20:]]
    assert all(x != y for x, y in itertools.pairwise(clustered))
    read = {launch.first_word for launch in driver.replays[-1]}
    assert a.address not in read and len(read) * 4096 * 2048 * 2 > 2 * 50 * 2**20
    assert (
        not driver.graphs
        and not driver.streams
        and set(driver.memory) - held == {d.__cuda_array_interface__["data"][0]}
    )


def tuning_a_long_list_leaves_no_pinned_table(driver):
    records.folder = lambda: driver.folder / "records"
    rig.MAX_SETS, timing.MAX_REPEATS = 2, 2
    a, b, out = long_list()
    held = set(driver.memory)
    result = fl.tune(fl.grouped_matmul, a, b, out=out, config=CONFIG, mode="first")
    assert result.microseconds and driver.captured_sources and set(driver.memory) == held


def an_imported_binary_needs_no_nvrtc_and_masks_no_edit(driver):
    folder = driver.folder
    os.environ["FALCHION_CACHE_DIR"] = str(folder / "builder")
    assert main(["cache", "build", "sm_90", "256x64x512", "--type=f16", "--layout=rr", "--configs=1"]) == 0
    assert main(["cache", "export", str(folder / "bundle")]) == 0
    os.environ["FALCHION_CACHE_DIR"] = str(folder / "server")
    assert main(["cache", "import", str(folder / "bundle")]) == 0

    def missing():
        raise fl.DeviceError("no NVRTC")

    nvrtc.compiler, compiles = missing, fl.stats().compiles
    a, b, out = arrays()
    fl.matmul(a, b, out=out)
    assert driver.launches and fl.stats().compiles == compiles
    (folder / "types.cuh").write_text((PACKAGED / "types.cuh").read_text() + "// An edit.")
    os.environ["FALCHION_KERNEL_PATH"] = str(folder)
    fl.reload()
    with pytest.raises(fl.DeviceError, match="no NVRTC"):
        fl.matmul(a, b, out=out)


def misplaced_and_unused_edits_are_logged(driver):
    log = logging.handlers.BufferingHandler(10)
    fl.logger.addHandler(log)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FALCHION_KERNEL_PATH"] = folder
        Path(folder, "simt.cuh").write_text("// Misplaced.")
        Path(folder, "reduce.cuh").write_text(
            (PACKAGED / "reduce.cuh").read_text() + "// Not in this kernel."
        )
        a, b, out = arrays()
        fl.matmul(a, b, out=out, config=CONFIG)
    misplaced, unused = (record.getMessage() for record in log.buffer)
    assert (
        misplaced.endswith("mainloop/simt.cuh") and "reduce.cuh has no effect on a call on cuda:0" in unused
    )


def a_duplicate_of_a_plan_owns_its_state(driver):
    a, b, _ = arrays()
    plan, values = fl.Gemm(element=np.float16), np.arange(1, 7, dtype=np.int32).tobytes()
    plan.bind(counts=fl.State((2, 3), "int32"))
    plan.run(a, b)
    first = plan.bound["counts"].__cuda_array_interface__["data"][0]
    ctypes.memmove(first, values, len(values))
    for other in copy.deepcopy(plan), pickle.loads(pickle.dumps(plan)):
        address = other.bound["counts"].__cuda_array_interface__["data"][0]
        assert address != first and ctypes.string_at(address, len(values)) == values
        other.run(a, b)
        assert other.bound["counts"].shape == (2, 3)


def workspace_comes_from_the_users_allocator(driver):
    a, b, out = arrays("cuda:1")
    keywords, asked, freed = {"out": out, "config": replace(CONFIG, split_k=4), "stream": 64}, [], []
    planned = fl.explain(fl.matmul, a, b, **keywords).program

    def allocate(size, stream):
        buffer = Buffer(size, f"cuda:{driver.gpu}")
        buffer.ptr = buffer.address + shift
        asked.append((size, stream.__cuda_stream__(), driver.gpu, buffer.ptr))
        weakref.finalize(buffer, lambda: freed.append(len(driver.launches)))
        return buffer

    fl.matmul(a, b, **keywords)
    shift = 0
    fl.set_allocator(allocate)
    fl.matmul(a, b, **keywords)
    ((*request, address),) = asked
    assert request == [planned.workspace_bytes, (0, 64), 1] and freed == [4]
    scratch = [(at, x.tensor) for at, x in planned.launches[-1].params.pointers if x.tensor.slot == WORKSPACE]
    assert scratch and all(word(driver.launches[-1].block + at) == address + x.offset for at, x in scratch)

    held = set(driver.memory)
    driver.capturing.add(64)
    fl.matmul(a, b, **keywords)
    driver.capturing.clear()
    assert (len(asked), len(driver.launches), set(driver.memory)) == (1, 6, held)
    shift = 16
    with pytest.raises(fl.ArgumentTypeError, match="aligned to 256"):
        fl.matmul(a, b, **keywords)
    fl.set_allocator(None)
    fl.matmul(a, b, **keywords)
    assert (len(asked), len(driver.launches), driver.thread.contexts) == (2, 8, [])
    with pytest.raises(fl.ArgumentTypeError, match="expected a function"):
        fl.set_allocator("rmm")


def the_interfaces_device_variable_places_host_arrays_and_the_pool(driver):
    os.environ["CUTLASS_CUDA_DEVICE_ID"] = "1"
    assert (fl.device_id(), fl.device_cc(), fl.device_cc(0), driver.thread.contexts) == (1, 90, 90, [])
    with pytest.raises(fl.DeviceError, match="cuda:1"):
        fl.device_cc(2)
    plan = fl.Gemm(element=np.float16)
    plan.tile_description = {"threadblock_shape": [64, 64, 64]}
    plan.run(A, B)
    plan.run(*arrays("cuda:0")[:2])
    assert [launch.gpu for launch in driver.launches] == [1, 0]

    release_threshold, reserved, allocate, sizes = 4, 5, driver.cuMemAlloc, []
    driver.cuMemAlloc = lambda to, size: (sizes.append((size, driver.gpu)), allocate(to, size))
    driver.pool[reserved] = 3 << 33
    assert fl.create_memory_pool(4096, 1 << 35).pool_size() == 3 << 33
    assert (sizes, driver.pool[release_threshold]) == ([(4096, 1)], 1 << 35)
    fl.initialize_cuda_context()
    assert driver.thread.contexts == [CONTEXT + 1]


def an_export_carries_gpu_arrays_to_each_gpu(driver):
    mask = np.random.default_rng(0).standard_normal(B.shape).astype(np.float16)
    plan = fl.Gemm(element=np.float16)
    plan.tile_description = {"threadblock_shape": [64, 64, 64]}
    plan.prologue_B = lambda w, mask: w * mask
    plan.bind(mask=place(mask, "cuda", order="column", pad=3, flip=[0]))
    run = fl.emit.pytorch(plan.construct(), "masked", 90, jit=True).run
    for gpu, uploads in [(1, 1), (0, 1), (1, 0)]:
        a, b, _ = arrays(f"cuda:{gpu}")
        driver.uploads.clear()
        run(a, b)
        assert (driver.launches[-1].gpu, driver.uploads) == (gpu, [mask.nbytes] * uploads)
        held = [
            at
            for at, (block, home) in driver.memory.items()
            if (len(block), home) == (mask.nbytes + 256, gpu)
        ]
        assert mask.tobytes() in [ctypes.string_at(at, mask.nbytes) for at in held]


def tiled_maps_are_encoded_with_the_drivers_enums(driver):
    kinds, swizzles = cuda.CUtensorMapDataType, cuda.CUtensorMapSwizzle
    cases = {np.int8: "UINT8", np.float16: "UINT16", np.float32: "TFLOAT32"}
    for dtype, name in cases.items():
        a, b = place(A.astype(dtype), "cuda"), place(B.astype(dtype), "cuda", order="column")
        keywords = {"config": fl.Config(family="sm90", split_k=1), "out_dtype": "f32"}
        keywords["precision"] = "tf32" if name == "TFLOAT32" else None
        driver.tiled_maps.clear()
        fl.matmul(a, b, **keywords)
        (planned,) = fl.explain(fl.matmul, a, b, **keywords).program.launches
        assert driver.tiled_maps == [
            (
                getattr(kinds, f"CU_TENSOR_MAP_DATA_TYPE_{name if x.tensor.slot < 2 else 'UINT32'}"),
                *(x.extents, x.byte_strides, x.box[::-1] + (1,) * (len(x.extents) - 2)),
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(swizzles, f"CU_TENSOR_MAP_SWIZZLE_{x.swizzle_bytes}B"),
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            for _, x in planned.params.maps
        ]


def a_new_size_only_encodes_its_maps_and_launches(driver):
    device = get_device("cuda")
    a, b, out = arrays()
    config = fl.explain(fl.matmul, a, b, out=out, config=CONFIG).config
    fl.matmul(a, b, out=out, config=config)
    program = fl.explain(fl.matmul, place(A[:128], "cuda"), b, config=config).program
    driver.thread.contexts, nvrtc.loadable_cubin = [CONTEXT], None
    get_context(0)._waiter.shutdown()  # It calls the driver too, for the first call's borrowed arrays.
    driver.calls.clear()
    device.load(program)([a.address, b.address, out.address, 0], [], 0)
    assert set(driver.calls) == {"cuCtxGetCurrent", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"}


def calls_run_in_the_callers_green_context(driver):
    a, b, out = arrays()
    fl.matmul(a, b, out=out, config=SPLIT)
    driver.thread.contexts, loaded = [CONTEXT, GREEN_CONTEXT], driver.modules
    driver.launches.clear()
    fl.matmul(a, b, out=out, config=SPLIT)
    fl.matmul(A, B, config=SPLIT)
    assert driver.modules == loaded
    fl.grouped_matmul(*long_list()[:2], config=CONFIG)
    fl.conv2d(np.ones((2, 9, 12, 24), np.float16), np.ones((8, 3, 2, 24), np.float16), config=CONFIG)
    assert {launch.context for launch in driver.launches} == {GREEN_CONTEXT}
    assert driver.thread.contexts == [CONTEXT, GREEN_CONTEXT]
    fl.matmul(*arrays("cuda:1")[:2], config=SPLIT)
    assert driver.launches[-1].context == CONTEXT + 1


def a_stream_brings_its_own_context(driver):
    a, b, out = arrays()
    driver.stream_contexts = {64: GREEN_CONTEXT, 80: CONTEXT, 96: CONTEXT + 1}
    for driver.thread.contexts in [[], [CONTEXT], [GREEN_CONTEXT], [CONTEXT + 1]]:
        driver.waits.clear()
        fl.matmul(Interface(a, 64), Interface(b, 80), out=Interface(out), config=CONFIG)
        assert (driver.launches[-1].context, driver.waits) == (GREEN_CONTEXT, [(80, 64), (64, 80)])
    for _ in range(2):
        with pytest.raises(fl.ArgumentError, match="stream is on cuda:1; expected the call's GPU, cuda:0"):
            fl.matmul(a, b, out=out, config=CONFIG, stream=96)


def tuning_in_a_green_context_times_the_whole_gpu(driver):
    records.folder = lambda: driver.folder / "records"
    rig.MAX_SETS, timing.MAX_REPEATS = 2, 2
    a, b, out = arrays()
    driver.thread.contexts = [GREEN_CONTEXT]
    with fl.tuning(mode="first"):
        fl.matmul(a, b, out=out, config=CONFIG)
    assert {launch.context for replay in driver.replays for launch in replay} == {CONTEXT}
    assert (driver.launches[-1].context, driver.thread.contexts) == (GREEN_CONTEXT, [GREEN_CONTEXT])


def assert_freed(driver, addresses):
    """Another thread frees what a graph owned."""
    deadline = time.monotonic() + 60
    while addresses & set(driver.memory):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def a_graph_owns_the_results_that_were_allocated_in_its_capture(driver):
    x, w = (Interface(place(B[:64], "cuda"), 64) for _ in range(2))
    driver.blocking.add(64)
    for keywords in [{"stream": 64, "config": CONFIG}, {"config": CONFIG}]:
        before = set(driver.memory)
        driver.capturing.add(64)
        fl.matmul(fl.matmul(x, w, **keywords), w, **keywords)
        results = set(driver.memory) - before
        assert len(results) == 2 and driver.launches[-1].first_word in results
        assert ({launch.stream for launch in driver.launches}, driver.waits) == ({64}, [])
        driver.destroy_capture(64)
        assert_freed(driver, results)


def a_capture_waits_on_the_host_for_work_outside_it(driver):
    x, w = (Interface(place(B[:64], "cuda")) for _ in range(2))
    on_legacy, on_side = (fl.matmul(x, w, config=CONFIG, stream=stream) for stream in (0, 80))
    driver.launches.clear()
    driver.capturing.add(64)
    for driver.blocking in [set(), {64}]:
        for operand, waited in [(on_legacy, 0), (on_side, 80), (Interface(x.view, 96), 96)]:
            driver.synchronized.clear()
            fl.matmul(operand, w, config=CONFIG, stream=64)
            # A blocking stream waits for the legacy one by itself.
            assert driver.synchronized == ([waited] if waited or not driver.blocking else [])
            fl.matmul(operand, Interface(w.view, 64), config=CONFIG)
    assert {launch.stream for launch in driver.launches} == driver.capturing == {64}
    driver.destroy_capture(64)


def an_array_dropped_during_a_blocking_capture_is_freed_after_it(driver):
    a, b, _ = arrays()
    results = [fl.matmul(a, b, config=CONFIG) for _ in range(2)]
    addresses = {x.__cuda_array_interface__["data"][0] for x in results}
    get_context(0)._waiter.shutdown()
    driver.capturing, driver.blocking = {64}, {64}
    results.pop()
    assert addresses <= set(driver.memory)
    driver.destroy_capture(64)
    results.pop()
    assert not addresses & set(driver.memory)


def a_gpu_without_memory_pools_allocates_plainly(driver):
    driver.attributes[MEMORY_POOLS_SUPPORTED] = 0
    records.folder = lambda: driver.folder / "records"
    rig.MAX_SETS, timing.MAX_REPEATS = 2, 2
    fl.matmul(A, B, config=SPLIT, device="cuda")
    assert fl.tune(fl.matmul, A, B, config=CONFIG, mode="first", device="cuda").microseconds
    assert fl.create_memory_pool(4096).pool_size() == 0 and not driver.memory

    a, b, out = arrays()
    before = set(driver.memory)
    driver.capturing.add(64)
    fl.matmul(a, b, out=out, config=SPLIT, stream=64)
    workspace = set(driver.memory) - before
    assert len(workspace) == 1
    driver.destroy_capture(64)
    assert_freed(driver, workspace)


def bindings_too_new_for_the_driver_name_the_extra(driver):
    driver.version, nvrtc.require_usable = 12040, lambda target: None  # As if NVRTC were 12.
    records.folder = lambda: driver.folder / "records"
    a, b, _ = arrays()
    driver.capturing.add(64)
    fl.matmul(Interface(a, 80), b, config=SPLIT, stream=64)
    driver.capturing.clear()
    fl.matmul(Interface(a, 80), B, config=SPLIT, stream=64)
    if cuda.CUDA_VERSION >= 13000:
        with pytest.raises(fl.DeviceError, match=r"CUDA 12\.4.*\nFix: .*570.*cu12 extra"):
            fl.tune(fl.matmul, a, b, config=CONFIG, mode="first")
        with contextlib.redirect_stdout(io.StringIO()) as report:
            main(["doctor"])
        assert "FAIL tuning" in report.getvalue() and "cu12 extra" in report.getvalue()


SCENARIOS = [
    tiled_maps_are_encoded_with_the_drivers_enums,
    a_new_size_only_encodes_its_maps_and_launches,
    calls_run_in_the_callers_green_context,
    a_stream_brings_its_own_context,
    tuning_in_a_green_context_times_the_whole_gpu,
    a_graph_owns_the_results_that_were_allocated_in_its_capture,
    a_capture_waits_on_the_host_for_work_outside_it,
    an_array_dropped_during_a_blocking_capture_is_freed_after_it,
    a_gpu_without_memory_pools_allocates_plainly,
    bindings_too_new_for_the_driver_name_the_extra,
    workspace_comes_from_the_users_allocator,
    the_interfaces_device_variable_places_host_arrays_and_the_pool,
    an_export_carries_gpu_arrays_to_each_gpu,
    candidates_are_timed_in_turn_on_more_input_than_l2_holds,
    tuning_a_long_list_leaves_no_pinned_table,
    an_imported_binary_needs_no_nvrtc_and_masks_no_edit,
    misplaced_and_unused_edits_are_logged,
    a_duplicate_of_a_plan_owns_its_state,
    launches_follow_their_arrays_and_streams,
    every_kernel_of_a_call_moves_to_its_stream,
    launches_use_the_same_default_stream_as_the_bindings,
    a_refused_launch_is_named_and_not_counted,
    addresses_that_return_are_restored_with_the_new_stream_and_scalars,
    im2col_maps_are_encoded_width_first,
    arrays_run_on_their_own_gpu_and_the_context_is_restored,
    a_first_call_can_be_captured,
    each_capture_of_a_list_keeps_its_own_table,
    one_copy_brings_every_table_of_a_list,
    borrowed_arrays_are_waited_for_and_outlive_the_kernel,
    host_arrays_are_staged_sparingly,
    a_child_of_a_process_that_has_called_is_told_to_spawn,
]


@pytest.fixture(scope="module")
def server():
    """A process that has made this file's imports, which take longer than most scenarios."""
    environment = {**os.environ, "FALCHION_DEVICE": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=environment, **pipes) as process:
        yield process


def serve():
    """Forks for each request. The child returns, so that its interpreter shuts down as a program's would."""
    for request in sys.stdin:
        name, folder = request.rstrip("\n").split(" ", 1)
        if not (child := os.fork()):
            output = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT)
            os.dup2(output, sys.stdout.fileno())
            os.dup2(output, sys.stderr.fileno())
            signal.alarm(120)
            globals()[name](FakeDriver(folder))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl"), reason="a real driver could be found in the fake's place"
)
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_scenario(name, server, tmp_path):
    print(name, tmp_path, file=server.stdin, flush=True)
    status, output = int(server.stdout.readline()), (tmp_path / "output").read_text()
    assert status == 0 and "Exception ignored" not in output, output


if __name__ == "__main__":
    serve()
