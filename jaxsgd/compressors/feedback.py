"""Error feedback: Seide et al., 2014; Karimireddy et al., 2019."""

from typing import NamedTuple

import jax

from jaxsgd import trees
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_choice, check_kind
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Memory(NamedTuple):
    residual: Tree  # None without error feedback
    compressor: Tree


def check(compressor: Compressor | None) -> None:
    if compressor is not None:
        check_kind("compressor", compressor, Compressor, "top_k(0.01)")
        check_choice("error_feedback", compressor.error_feedback, True, False)


def init(compressor: Compressor | None, values: Tree, workers: Workers) -> Memory:
    if compressor is None:
        return Memory(None, ())
    residual = trees.zeros_like(values) if compressor.error_feedback else None
    return Memory(residual, compressor.init(values, workers))


def average(
    compressor: Compressor | None, values: Tree, memory: Memory, workers: Workers
) -> tuple[Tree, Memory]:
    """mean_j q_j, where v_i = values_i + e_i;  q_i = C(v_i);  e_i <- v_i - q_i."""
    if compressor is None:
        return workers.mean(values), memory
    residual = memory.residual
    values = values if residual is None else trees.add(values, residual)
    mean, own, state = compressor.exchange(values, memory.compressor, workers)
    if residual is not None:
        residual = compressor.limit(trees.subtract(values, own), memory.compressor, workers)
    return mean, Memory(residual, state)


def metrics(compressor: Compressor | None, memory: Memory) -> dict[str, jax.Array]:
    return compressor.metrics(memory.compressor) if compressor else {}
