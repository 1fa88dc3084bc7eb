"""Deeplearning4j's threshold encoding."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.bits import pack, unpack
from jaxsgd.compressors.ranking import largest, slots
from jaxsgd.compressors.sparse import scatter
from jaxsgd.errors import UsageError, check_number, check_whole
from jaxsgd.trees import Tree

_LEAST_THETA = 1e-30  # at 0, theta could never grow again


class ThresholdState(NamedTuple):
    threshold: jax.Array
    density: jax.Array
    entries_sent: jax.Array


@dataclasses.dataclass(frozen=True)
class adaptive_threshold(Compressor):
    """Sends +-theta for each entry that reaches it, and steers theta towards a density.

        q = theta sign(v) where |v| >= theta, else 0

    Strom, "Scalable Distributed DNN Training Using Commodity GPU Cloud Computing", 2015.

    Args:
      initial: each worker's first theta.
      min_density: if a smaller share of the entries reaches theta, it is multiplied by `decay`.
      max_density: if a larger share does, it is divided by `decay`.
      decay: the default halves theta in 20 steps.
      clip: every `clip_every` steps, the residual is clamped to +-clip theta. None skips this.
      capacity: None sends a bitmap of 2 bits an entry. A fraction sends that many slots of one
        signed int32 index each; if more entries qualify, the largest go.

    Example:
      >>> try_scheme(allreduce(adaptive_threshold(initial=0.5, max_density=0.5)))
      error 0.057, 42,000 bytes sent
    """

    initial: float = 1e-4
    min_density: float = 1e-4
    max_density: float = 1e-2
    decay: float = 2 ** (-1 / 20)
    clip: float | None = 5.0
    clip_every: int = 5
    capacity: float | None = None
    error_feedback: bool = True

    def __post_init__(self) -> None:
        check_number("initial", self.initial, "(0, inf)")
        check_number("min_density", self.min_density, "[0, 1]")
        check_number("max_density", self.max_density, "[0, 1]")
        if self.min_density > self.max_density:
            raise UsageError(f"min_density must be at most max_density, {self.max_density}")
        check_number("decay", self.decay, "(0, 1]")
        check_whole("clip_every", self.clip_every)
        if self.clip is not None:
            check_number("clip", self.clip, "(0, inf)")
        if self.capacity is not None:
            check_number("capacity", self.capacity, "(0, 1]")

    def init(self, values: Tree, workers: Workers) -> ThresholdState:
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(values))
        return ThresholdState(jnp.asarray(self.initial, dtype), jnp.float32(0), jnp.int32(0))

    def encode(
        self, values: Tree, state: ThresholdState, workers: Workers
    ) -> tuple[Tree, ThresholdState]:
        vector = trees.flatten(values)
        theta = state.threshold
        if self.capacity is None:
            codes = pack(jnp.where(vector >= theta, 1, jnp.where(vector <= -theta, 2, 0)), bits=2)
            sent = passing = jax.lax.population_count(codes).sum(dtype=jnp.int32)
        else:
            indices = largest(vector, slots(self.capacity, vector.size))
            entries = vector[indices]
            signed = jnp.where(entries < 0, -1, 1) * (indices + 1)
            codes = jnp.where(abs(entries) < theta, 0, signed).astype(jnp.int32)
            sent = (codes != 0).sum(dtype=jnp.int32)
            passing = (abs(vector) >= theta).sum()
            workers.adjust_payload(-4, codes.size - sent)
        density = passing / vector.size
        lower = jnp.maximum(theta * self.decay, _LEAST_THETA)
        higher = theta / self.decay
        adapted = jnp.where(density > self.max_density, higher, theta)
        adapted = jnp.where(density < self.min_density, lower, adapted)
        return (theta, codes), ThresholdState(adapted, density.astype(jnp.float32), sent)

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        theta, codes = message
        if self.capacity is not None:
            return scatter(abs(codes) - 1, theta[..., None] * jnp.sign(codes), like)
        codes = unpack(codes, bits=2, count=trees.size(like))
        return trees.unflatten(jnp.where(codes == 1, theta, jnp.where(codes == 2, -theta, 0)), like)

    def decode_sum(self, messages: Tree, like: Tree, workers: Workers) -> Tree:
        if self.capacity is None:
            return super().decode_sum(messages, like, workers)
        return self.decode(messages, like, workers)

    def limit(self, residual: Tree, state: ThresholdState, workers: Workers) -> Tree:
        if self.clip is None:
            return residual
        is_due = workers.step % self.clip_every == 0
        bound = jnp.where(is_due, self.clip * state.threshold, jnp.inf)
        return jax.tree.map(lambda e: jnp.clip(e, -bound, bound).astype(e.dtype), residual)

    def metrics(self, state: ThresholdState) -> dict[str, jax.Array]:
        return state._asdict()
