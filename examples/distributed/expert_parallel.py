"""Expert parallelism: each rank holds some of the experts, and tokens travel to them by all-to-all.

    torchrun --standalone --nproc-per-node 2 examples/distributed/expert_parallel.py

It uses NCCL if there is a GPU for each rank, and otherwise gloo on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist

import falchion as fl


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r, and receives `received[r]`. The gradient goes the other way."""

    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.counts = received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
        return arrived

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.counts), None, None


def parallel_moe(x, w_gate_up, w_down, experts, weights):
    """As `fl.torch.moe`, with this rank's tokens and its share of the experts. `experts` numbers them all."""
    world, own = dist.get_world_size(), len(w_down)
    # A token goes once to each rank that has any of its experts.
    is_needed = (experts // own == torch.arange(world, device=x.device)[:, None, None]).any(-1)
    ranks, tokens = is_needed.nonzero(as_tuple=True)
    counts = is_needed.sum(1)
    # All-to-all takes its sizes on the host, so this is where the layer waits for the GPU.
    sent, received = counts.tolist(), AllToAll.apply(counts, [1] * world, [1] * world).tolist()
    guests, choices, shares = (AllToAll.apply(t[tokens], sent, received) for t in (x, experts, weights))

    # The choices of other ranks' experts are out of range here, and so add nothing.
    results = fl.torch.moe(guests, w_gate_up, w_down, choices - dist.get_rank() * own, shares)

    returned = AllToAll.apply(results, received, sent)
    return returned.new_zeros(world, *x.shape).index_put((ranks, tokens), returned).sum(0)


def main(init_method="env://"):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= world
    torch.set_default_device(f"cuda:{rank}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", init_method, rank=rank, world_size=world)

    # Every rank makes the whole layer too, to check its own part of the result and of each gradient.
    torch.manual_seed(0)
    tokens, hidden, inner, count = 37 * world, 64, 32, 3 * world
    x, dy = torch.randn(2, tokens, hidden)
    w_gate_up, w_down = torch.randn(count, 2 * inner, hidden) / 8, torch.randn(count, hidden, inner) / 8
    weights, experts = torch.randn(tokens, count).softmax(-1).topk(2)

    def run(layer, share):
        leaves = [share(t).clone().requires_grad_() for t in (x, w_gate_up, w_down, weights)]
        y = layer(*leaves[:3], share(experts), leaves[3])
        return y, *torch.autograd.grad(y, leaves, share(dy))

    expected = [t.chunk(world)[rank] for t in run(fl.torch.moe, lambda t: t)]
    torch.testing.assert_close(
        run(parallel_moe, lambda t: t.chunk(world)[rank]), expected, rtol=1e-4, atol=1e-4
    )
    print(f"rank {rank} of {world}: the result and the gradients agree with one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
