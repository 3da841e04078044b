"""Each of the emulator's checks, on a small kernel that is right until `faulty` is set."""

import re

import numpy as np
import pytest
from emulator_helpers import Call

from falchion.codegen.params import Pointer, TensorMap
from falchion.core.errors import KernelError

# Two blocks of 128 threads in a cluster, with a barrier that counts one arrival.
FRAME = """
FL_KERNEL({name}, 128, 4) {{
  const bool faulty = p.faulty, leader = thread_index() == 0;
  const int t = thread_index(), rank = block_index();
  const u32 tile = shared_base(), barrier = tile + 8192;
  const auto load = [&](int bytes = 8192, int column = 0) {{
    if (leader) barrier_arrive_expecting(barrier, bytes), tma_load(tile, p.tiles, {{column, 0, 0}}, barrier);
  }};
  f32 d[4];
  const auto multiply = [&](u32 a) {{
    const auto descriptor = [](u32 address) {{ return matrix_descriptor(address, 0, 1024, 128); }};
    wgmma_fence();
    Wgmma<8, f32, f16, f16, false, false>::multiply(d, descriptor(a), descriptor(tile), false);
    wgmma_commit();
  }};
  const auto store = [&](const TensorMap& map, int row = 0) {{
    if (leader) tma_store(map, {{0, row, 0}}, tile), commit_tma_stores();
  }};
  if (leader) barrier_init(barrier, 1), fence_barrier_init();
  sync_cluster();
  if (!p.early) await_earlier_kernels();
  {body}
}}
"""

# The kernel's body, and what its error must say.
CHECKS = {
    "store_past_the_end": (
        "store_global(p.out.data + t + faulty, 1.0f);",
        r"thread 127: out of bounds: writes 4 bytes at byte 512 of p.out.data, which spans 512 bytes "
        r"\(store_global at kernel.cpp:\d+\)",
    ),
    "load_before_the_start": (
        "load_global(p.in + t - faulty);",
        "thread 0: .* reads 4 bytes at byte -4 of p.in",
    ),
    "prefetch_past_the_end": ("prefetch_to_l2(p.in + 127 + faulty);", "out of bounds.* p.in.*prefetch_to_l2"),
    "copy_past_the_end": (
        "copy_async(tile + 16 * t, p.in + 128, 4 * faulty);",
        "out of bounds.* p.in.*copy_async",
    ),
    "store_to_an_input": ("if (faulty) store_global(const_cast<f32*>(p.in), 1.0f);", "read-only.* p.in"),
    "misaligned_global": (
        "load_global((const Bytes16*)(p.in + faulty));",
        "misaligned: reads 16 bytes.* p.in",
    ),
    "misaligned_shared": ("load_shared<f64>(tile + 4 * faulty);", "misaligned: shared byte 4"),
    "shared_past_the_end": (
        "load_shared<f64>(barrier + 8 + 8 * faulty);",
        "out of bounds.* of shared memory",
    ),
    "null_pointer": ("*(volatile f32*)(faulty ? nullptr : p.out.data) = 0;", "invalid address"),
    "stack_overflow": (
        """struct Deep {
          static int go(int n) { volatile int pad[64] = {n}; return n ? go(n - 1) + pad[0] : 0; }
        };
        store_global(p.out.data, f32(Deep::go(faulty ? 1 << 20 : 9)));""",
        "overflows its stack",
    ),
    "trap": ("if (faulty && t == 77) __trap();", "thread 77: traps"),
    "copy_not_awaited": (
        """copy_async(tile + 16 * t, p.in, 16);
        commit_copies();
        faulty ? wait_for_copies<1>() : wait_for_copies<0>();
        load_shared<f32>(tile + 16 * t);""",
        "race: reads shared byte .* while a copy_async may still write it",
    ),
    "copy_of_another_warp": (
        """copy_async(tile + 16 * t, p.in, 16);
        commit_copies();
        wait_for_copies<0>();
        faulty ? sync_warp() : sync_block();
        store_global(p.out.data + t, load_shared<f32>(tile + 16 * (t ^ 32)));
        if (load_global(p.out.data + t) != 1) __trap();""",
        "traps|race",
    ),
    "load_not_awaited": (
        "load(); sync_block(); if (!faulty) barrier_wait(barrier, 0); multiply(tile); wgmma_wait<0>();",
        r"race: reads shared byte .* while a tma_load may still write it \(wgmma",
    ),
    "stage_refilled_early": (
        """load();
        barrier_wait(barrier, 0);
        multiply(tile);
        if (!faulty) wgmma_wait<0>();
        sync_block();
        load();
        wgmma_wait<0>();
        barrier_wait(barrier, 1);""",
        r"race: writes shared byte .* while a wgmma may still read it \(tma_load",
    ),
    "too_many_bytes_expected": (
        "load(8192 + 16 * faulty); barrier_wait(barrier, 0);",
        r"deadlock\n  block 0, threads 0 to 127: barrier_wait at kernel.cpp:\d+, on the barrier at shared "
        "byte 8192, whose phase 0 lacks 0 of 1 arrivals and 16 bytes\n  block 1",
    ),
    "missing_arrival": (
        "if (leader && !(faulty && rank)) barrier_arrive_at(barrier, 1 - rank); barrier_wait(barrier, 0);",
        "deadlock\n  block 0.* lacks 1 of 1 arrivals and 0 bytes\n  block 1, threads 0 to 127: exited",
    ),
    "extra_arrival": (
        "load(); if (leader && faulty) barrier_arrive(barrier); barrier_wait(barrier, 0);",
        "gets more than its 1 arrivals",
    ),
    "barrier_not_initialised": ("barrier_wait(barrier + 8 * faulty, 1);", "byte 8200 .* is not initialised"),
    "barrier_overwritten": ("if (faulty) store_shared(barrier, 0); barrier_wait(barrier, 1);", "overwritten"),
    "barrier_not_fenced": (
        """if (leader) barrier_init(barrier, 1);
        if (!faulty) fence_barrier_init();
        load();
        sync_block();
        barrier_wait(barrier, 0);""",
        "had no fence_barrier_init",
    ),
    "exit_before_a_peer_signals": (
        "if (leader && rank) barrier_arrive_at(barrier, 0); if (!faulty) sync_cluster();",
        "which has exited|exits while the barrier at shared byte 8192 can still be signalled by block 1",
    ),
    "exit_during_a_load": ("load(); if (!faulty) barrier_wait(barrier, 0);", "exits while .*tma_load"),
    "exit_during_a_store": (
        "store(p.tiles); if (!faulty) wait_for_tma_stores<0>();",
        "exits while its TMA store may still read",
    ),
    "exit_during_a_wgmma": ("multiply(tile); if (!faulty) wgmma_wait<0>();", "its wgmma is unfinished"),
    "staging_reused_early": (
        """store(p.tiles);
        faulty ? wait_for_tma_stores<1>() : wait_for_tma_stores<0>();
        sync_block();
        store_shared(tile + 4 * t, t);""",
        "race: writes shared byte .* while a tma_store may still read it",
    ),
    "missing_proxy_fence": (
        """store_shared(tile + 16 * t, t);
        if (!faulty || t != 9) fence_async_proxy();
        sync_block();
        store(p.tiles);
        wait_for_tma_stores<0>();""",
        "reads shared byte 144, which thread 9 wrote with no fence_async_proxy",
    ),
    "store_with_ragged_rows": (
        "store(faulty ? p.ragged : p.tiles); wait_for_tma_stores<0>();",
        "p.ragged, whose rows do not end on 16 bytes",
    ),
    "store_before_the_start": (
        "store(p.tiles, -faulty); wait_for_tma_stores<0>();",
        "negative coordinate -1",
    ),
    "misaligned_column": ("load(8192, 8 - faulty); barrier_wait(barrier, 0);", "column 7 of p.tiles"),
    "misaligned_prefetch": (
        "tma_prefetch(p.tiles, {8 - faulty, 0, 0});",
        "column 7 of p.tiles.*tma_prefetch",
    ),
    "copied_tensor_map": (
        "const TensorMap copy = p.tiles; prefetch_tensor_map(faulty ? copy : p.tiles);",
        "not one of the kernel's parameters",
    ),
    "misaligned_descriptor": ("multiply(tile + 128 * faulty); wgmma_wait<0>();", "A starts 128 bytes into"),
    "lanes_disagree": ("multiply(tile + 32 * (faulty && t == 5)); wgmma_wait<0>();", "gives other operands"),
    "warps_disagree": ("multiply(tile + 32 * (faulty && t >= 96)); wgmma_wait<0>();", "warps 0 and 3"),
    "diverged_warp": ("if (faulty && t == 40) sync_warp(); shuffle(t, 0);", "its warp has diverged"),
    "lane_left_out": ("if (!faulty || t != 40) shuffle(t, 0);", "threads 41 to 63: shuffle at"),
    "registers_overdrawn": (
        """if (t < 64) release_registers<40>();
        else faulty ? claim_registers<224>() : claim_registers<216>();""",
        "deadlock.*claim_registers",
    ),
}
SOURCE = "".join(FRAME.format(name=name, body=body) for name, (body, _) in CHECKS.items())


def run(name, faulty, early=False, capability=90):
    # Apart from each other, so that an overrun cannot land in a neighbour.
    memory, tiles = np.ones((4, 256), np.float32), np.zeros((1, 64, 64), np.float16)
    call = Call()
    members = {
        "in": Pointer(call.tensor(memory[1, :128])),
        "out": {"data": Pointer(call.tensor(memory[2, :128]), writable=True)},
        "tiles": TensorMap(call.tensor(tiles), (64, 64)),
        "ragged": TensorMap(call.tensor(tiles[..., :60]), (64, 64)),
        "faulty": call.scalar(faulty),
        "early": call.scalar(early),
    }
    try:
        call.run(SOURCE, members, name, capability, blocks=2, threads=128, cluster=2, shared_bytes=8208)
    finally:
        assert np.all(memory[:, 128:] == 1)


@pytest.mark.parametrize("name", CHECKS)
def test_a_fault_is_caught_in_any_order_and_the_next_launch_works(name, monkeypatch):
    for seed in range(4):
        monkeypatch.setenv("FALCHION_EMULATOR_SEED", str(seed))
        with pytest.raises(KernelError, match=rf"^kernel {name}: (block \d, thread \d+:|deadlock)") as caught:
            run(name, faulty=True)
        assert re.search(CHECKS[name][1], str(caught.value), re.DOTALL)
        run(name, faulty=False)


@pytest.mark.parametrize("name", ["store_past_the_end", "exit_during_a_load", "copy_not_awaited"])
def test_global_memory_waits_for_earlier_kernels(name):
    with pytest.raises(KernelError, match="touches global memory before await_earlier_kernels"):
        run(name, faulty=False, early=True)


def test_only_hopper_has_wgmma():
    with pytest.raises(KernelError, match=r"sm100 lacks this instruction, which only sm90 has \(wgmma"):
        run("exit_during_a_wgmma", faulty=False, capability=100)
