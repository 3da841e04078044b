"""DTensors in two gloo processes, each of which runs this file as a script."""

import itertools
import os
import subprocess
import sys

import pytest

import falchion as fl

torch = pytest.importorskip("torch")


def test_two_processes(tmp_path):
    if not torch.distributed.is_available() or not torch.distributed.is_gloo_available():
        pytest.skip("needs gloo")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "FALCHION_DEVICE": "cpu",
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def check_parallel_layers(mesh):
    """Column-parallel and then row-parallel, with one all-reduce each way, as in Megatron."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    nn = torch.nn
    reference = nn.Sequential(nn.Linear(7, 10), nn.SiLU(), nn.Linear(10, 5)).double()
    x, dy = torch.randn(2, 3, 7).double().requires_grad_(), torch.randn(2, 3, 5).double()
    expected = reference(x), *torch.autograd.grad(reference(x), [x, *reference.parameters()], dy)
    model = fl.torch.MLP(7, 10, 5, activation="silu").double()
    model.load_state_dict(dict(zip(model.state_dict(), reference.parameters(), strict=True)))
    parallelize_module(model, mesh, {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()})

    def fused(x):
        return fl.torch.mlp(DTensor.from_local(x, mesh), *model.parameters(), "silu").full_tensor()

    for function in (model, fused):
        x.grad = None
        model.zero_grad()
        with CommDebugMode() as communication:
            y = function(x)
            y.backward(dy)
        dx, *grads = [tensor.grad for tensor in (x, *model.parameters())]
        assert communication.get_total_counts() == 2, communication.get_comm_counts()
        assert [grad.placements for grad in grads] == [p.placements for p in model.parameters()]
        torch.testing.assert_close((y + 0, dx + 0, *[grad.full_tensor() for grad in grads]), expected)


def check_every_sharding(mesh, function, *shapes):
    """However the first two tensors are placed, the result and gradients are those of whole tensors."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    whole = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    y = function(*whole)
    dy = torch.randn_like(y)
    expected = y, *torch.autograd.grad(y, whole, dy), y
    choices = [[Replicate(), *map(Shard, range(min(3, len(shape))))] for shape in shapes[:2]]
    for placements in itertools.product(*choices):
        pairs = itertools.zip_longest(whole, placements, fillvalue=Replicate())
        parts = [distribute_tensor(x.detach(), mesh, [placement]).requires_grad_() for x, placement in pairs]
        y = function(*parts).full_tensor()
        got = [y + 0, *[grad.full_tensor() for grad in torch.autograd.grad(y, parts, dy)]]
        with torch.no_grad():
            got.append(function(*parts).full_tensor())
        torch.testing.assert_close(
            tuple(got), expected, msg=lambda text, p=placements: f"{shapes} {p}: {text}"
        )


def work(rank, store):
    from torch.distributed.tensor import DTensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    check_parallel_layers(mesh)

    def grouped(a, b):
        ends = torch.tensor([2, 2, 5])
        return fl.torch.grouped_matmul(
            a, b, DTensor.from_local(ends, mesh) if isinstance(a, DTensor) else ends
        )

    # The layer without an activation goes first, to catch a split of K that is remembered for the one with.
    for function, *shapes in [
        (fl.torch.linear, (5, 7), (3, 7), (3,)),
        (lambda *tensors: fl.torch.linear(*tensors, "tanh"), (5, 7), (3, 7), (3,)),
        (fl.torch.mlp, (5, 7), (9, 7), (9,), (3, 9), (3,)),
        (lambda x, w: fl.torch.linear(x, w.detach()) + fl.torch.linear(x.detach(), w), (5, 7), (3, 7)),
        (fl.torch.matmul, (2, 5, 7), (1, 7, 3)),
        (fl.torch.matmul, (5, 7), (7,)),
        (grouped, (6, 7), (3, 7, 4)),
        (fl.torch.conv2d, (2, 4, 5, 6), (6, 4, 2, 3), (6,)),
        (lambda *tensors: fl.torch.conv2d(*tensors, groups=2, activation="tanh"), (2, 4, 5, 6), (6, 2, 2, 3)),
    ]:
        check_every_sharding(mesh, function, *shapes)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
