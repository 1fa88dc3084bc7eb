"""Timing a training step in PyTorch, on the same terms as jaxsgd. This file needs only PyTorch."""

import statistics
import time
from collections.abc import Callable

import torch

Step = Callable[[], None]


def seconds_a_step(make: Callable[[], Step], device: str, least_seconds: float = 3) -> float:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    with torch.device(device):  # only while making it, since this slows down every call
        step = make()

    def seconds(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    seconds(2)
    steps = 10 if device == "cuda" else 1  # so that the host can run ahead of a GPU
    times = [seconds(steps) for _ in range(3)]
    while steps * sum(times) < least_seconds:
        times.append(seconds(steps))
    return statistics.median(times)


def as_graph(step: Step) -> Step:
    """The whole step as one CUDA graph, which costs one launch."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
