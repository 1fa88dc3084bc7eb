"""One host of PyTorch's DistributedDataParallel on Gloo. Prints samples a second for each case."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch_peer import RATE, build

BATCH = 32


@torch.no_grad()
def gossip(net: torch.nn.Module) -> None:
    """DDP has no hook for a ring, so this sends one flat buffer each way."""
    mine = parameters_to_vector(net.parameters())
    neighbours = [(dist.get_rank() + k) % dist.get_world_size() for k in (-1, 1)]
    theirs = [torch.empty_like(mine) for _ in neighbours]
    transfers = [dist.irecv(buffer, n) for buffer, n in zip(theirs, neighbours, strict=True)]
    for transfer in [*transfers, *(dist.isend(mine, n) for n in neighbours)]:
        transfer.wait()
    vector_to_parameters((mine + sum(theirs)) / 3, net.parameters())


def samples_per_second(case: str, steps: int) -> float:
    net = build("mlp", 1, 28) if case == "ring" else DistributedDataParallel(build("mlp", 1, 28))
    averager = PeriodicModelAverager(period=8)
    if case == "local_sgd":
        alone, _ = dist.new_subgroups(group_size=1)
        state = post_localSGD_hook.PostLocalSGDState(
            None, alone, 0, post_local_gradient_allreduce=False
        )
        net.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    if case == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=2, start_powerSGD_iter=2
        )
        net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(net.parameters(), RATE, fused=True)
    x, y = torch.randn(BATCH, 1, 28, 28), torch.randint(10, (BATCH,))
    for _ in range(2):  # the first half warms up
        dist.barrier()
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()
            if case == "local_sgd":
                averager.average_parameters(net.parameters())
            if case == "ring":
                gossip(net)
    return steps * BATCH * dist.get_world_size() / (time.perf_counter() - started)


def main() -> None:
    cases, coordinator, hosts, own = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(max(1, os.cpu_count() // int(hosts)))
    dist.init_process_group("gloo", f"tcp://{coordinator}", world_size=int(hosts), rank=int(own))
    print(json.dumps([samples_per_second(*case) for case in json.loads(cases)]))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
