"""Faults planted in a copy of the real kernels: the emulator must catch each, whatever the thread order."""

import re
from typing import NamedTuple

import numpy as np
import pytest

import falchion as fl
from falchion.codegen.headers import PACKAGED

M, N, K = 520, 264, 328
SM90 = fl.Config(
    family="sm90", tile=(128, 128, 64), stages=3, cluster=(2, 1), split_k=1, stream_k=False, swap=False
)
COOPERATIVE = fl.Config(**{**SM90.given(), "schedule": "cooperative"})
PINGPONG = fl.Config(**{**SM90.given(), "schedule": "pingpong"})
SM80 = fl.Config(family="sm80", tile=(128, 128, 32), stages=3, split_k=1, stream_k=False, swap=False)
IN_CLUSTER = fl.Config(family="sm90", tile=(256, 128, 64), cluster=(1, 1), split_k=2, swap=False)
WRONG_ANSWER = None


class Fault(NamedTuple):
    config: fl.Config
    header: str
    right: str
    wrong: str
    error: str | None


FAULTS = {
    "dropped wait for a stage": Fault(
        COOPERATIVE, "mainloop/sm90_pipeline.cuh", "hw::barrier_wait(full(), parity);", "", "race"
    ),
    "dropped wait for the last wgmma": Fault(
        COOPERATIVE, "mainloop/sm90.cuh", "turns.pass();\n  hw::wgmma_wait<0>();", "turns.pass();", "race"
    ),
    "stage released a step early": Fault(
        COOPERATIVE,
        "mainloop/sm90.cuh",
        "hw::wgmma_wait<1>();\n",
        "hw::wgmma_wait<2>();\n",
        "wgmma may still read",
    ),
    "missing arrival": Fault(
        COOPERATIVE,
        "mainloop/sm90.cuh",
        "if (step > 0) pipeline.release(previous);",
        "if (step > 1) pipeline.release(previous);",
        r"deadlock.*barrier_wait at mainloop/sm90_pipeline.cuh:\d+, on the barrier .* lacks",
    ),
    "missing turn": Fault(PINGPONG, "mainloop/sm90.cuh", "turns.wait();", "", "race|deadlock|gets more than"),
    "exit before the peer's arrivals": Fault(
        COOPERATIVE, "mainloop/sm90.cuh", "pipeline.drain();", ";", "has exited|can still be signalled"
    ),
    "barriers used before the peer has them": Fault(
        COOPERATIVE, "mainloop/sm90.cuh", "hw::sync_cluster();", ";", "is not initialised"
    ),
    "wrong swizzle in a descriptor": Fault(
        COOPERATIVE,
        "mainloop/sm90.cuh",
        ", Tile::box_width)",
        ", Tile::mn_major ? Tile::box_width : 64)",
        "misaligned: A starts",
    ),
    "wrong swizzle in the staging area": Fault(
        COOPERATIVE, "shared_tile.cuh", "% (box_width / 16) * 16;", "% (box_width / 32) * 16;", WRONG_ANSWER
    ),
    "missing proxy fence": Fault(
        COOPERATIVE, "epilogue/outputs.cuh", "hw::fence_async_proxy();", "", "no fence_async_proxy"
    ),
    "staging buffer reused early": Fault(
        COOPERATIVE,
        "epilogue/outputs.cuh",
        "Config::tma_outputs - 1>",
        "Config::tma_outputs>",
        "tma_store may still read",
    ),
    "slices sent before the peer is ready": Fault(
        IN_CLUSTER, "mainloop/sm90_split.cuh", "hw::sync_cluster();", "", "race|is not initialised"
    ),
    "dropped wait for the slices": Fault(
        IN_CLUSTER,
        "mainloop/sm90_split.cuh",
        "hw::barrier_wait(barrier, 0);",
        "",
        "store_remote may still write|has exited .store_remote",
    ),
    "too few bytes of slices expected": Fault(
        IN_CLUSTER,
        "mainloop/sm90_split.cuh",
        "1) * chunk_bytes",
        "1) * block_bytes",
        "store_remote may still write|has exited .store_remote",
    ),
    "store past the edge": Fault(
        SM80,
        "epilogue/epilogue.cuh",
        "work) - corner.row",
        "work) + 1 - corner.row",
        r"block \d+, thread \d+: out of bounds: writes .* of p\.out0",
    ),
    "dropped wait for cp.async": Fault(
        SM80,
        "mainloop/multistage.cuh",
        "<Config::stages - 2>",
        "<Config::stages - 1>",
        "copy_async may still write",
    ),
    "dropped sync after cp.async": Fault(
        SM80, "mainloop/multistage.cuh", "2>();\n    hw::sync_block();", "2>();", WRONG_ANSWER
    ),
}


def product_is_right(config):
    rng = np.random.default_rng(0)
    m, n = (200, 136) if config is IN_CLUSTER else (M, N)  # Its clusters must all fit the emulator's SMs.
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in [(m, K), (K, n)])
    # The rows below the output keep an overrun away from the other arrays.
    out = np.full((2 * m, n), np.nan, np.float16)
    try:
        fl.matmul(a, b, out=out[:m], config=config, device="emulator")
    finally:
        assert np.isnan(out[m:]).all()
    return np.allclose(out[:m], a.astype(np.float64) @ b.astype(np.float64), rtol=2**-10, atol=1e-3)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(fault):
        text = (PACKAGED / fault.header).read_text()
        assert text.count(fault.right) == 1, f"{fault.header} has changed: {fault.right!r} must occur once"
        copy = tmp_path / fault.header
        copy.parent.mkdir(exist_ok=True)
        copy.write_text(text.replace(fault.right, fault.wrong))
        monkeypatch.setenv("FALCHION_KERNEL_PATH", str(tmp_path))
        fl.reload()

    yield plant
    monkeypatch.undo()
    fl.reload()


@pytest.mark.parametrize(
    "config", [COOPERATIVE, PINGPONG, IN_CLUSTER, SM80], ids=["cooperative", "pingpong", "split", "sm80"]
)
def test_the_real_kernels_are_right_in_any_order(config, monkeypatch):
    for seed in range(3):
        monkeypatch.setenv("FALCHION_EMULATOR_SEED", str(seed))
        assert product_is_right(config)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(fault, plant, monkeypatch):
    plant(fault)
    for seed in range(3):
        monkeypatch.setenv("FALCHION_EMULATOR_SEED", str(seed))
        if fault.error is WRONG_ANSWER:
            assert not product_is_right(fault.config)
        else:
            with pytest.raises(fl.KernelError, match=re.compile(fault.error, re.DOTALL)):
                product_is_right(fault.config)
