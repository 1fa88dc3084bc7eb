"""Messages of index and value pairs, chosen from the whole model as one vector."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd import trees
from jaxsgd.comm.axes import vary, varying_axes
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.ranking import largest, slots
from jaxsgd.errors import check_number
from jaxsgd.trees import Tree


class Sparse(Compressor):
    """The message is (indices, values). The state is the number of entries in the last one."""

    def init(self, values: Tree, workers: Workers) -> Tree:
        return jnp.int32(0)

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        indices, entries = message
        return scatter(indices, entries, like)

    def decode_sum(self, messages: Tree, like: Tree, workers: Workers) -> Tree:
        return self.decode(messages, like, workers)

    def metrics(self, state: Tree) -> dict[str, jax.Array]:
        return {"entries_sent": state}


@dataclasses.dataclass(frozen=True)
class top_k(Sparse):
    """Sends the K = ceil(fraction d) entries of largest magnitude, in an all-gather: 8K bytes.

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018.

    Example:
      >>> try_scheme(allreduce(top_k(0.1)))
      error 0.036, 123,200 bytes sent
    """

    fraction: float
    error_feedback: bool = True

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, "(0, 1]")

    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        vector = trees.flatten(values)
        indices = largest(vector, slots(self.fraction, vector.size))
        return (indices, vector[indices]), jnp.int32(indices.size)


@dataclasses.dataclass(frozen=True)
class threshold(Sparse):
    """Sends the entries whose magnitude is at least `value`, in an all-gather: 8K bytes.

    Shapes are fixed, so the message has K = ceil(capacity d) slots. If more entries qualify, the
    largest go and the others stay in the residual.

    Aji and Heafield, "Sparse Communication for Distributed Gradient Descent", 2017.

    Example:
      >>> try_scheme(allreduce(threshold(0.5, capacity=0.25)))
      error 0.014, 302,400 bytes sent
    """

    value: float
    capacity: float = 0.05
    error_feedback: bool = True

    def __post_init__(self) -> None:
        check_number("value", self.value, "[0, inf)")
        check_number("capacity", self.capacity, "(0, 1]")

    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        (indices, entries), _ = top_k(self.capacity).encode(values, state, workers)
        unused = abs(entries) < self.value
        workers.adjust_payload(-4 - entries.dtype.itemsize, unused.sum())
        return (indices, jnp.where(unused, 0, entries)), (~unused).sum(dtype=jnp.int32)


def scatter(indices: jax.Array, entries: jax.Array, like: Tree) -> Tree:
    """Zeros shaped as `like`, with `entries` added at `indices` of the flat vector."""
    messages = indices.reshape(-1, indices.shape[-1]), entries.reshape(-1, indices.shape[-1])
    return trees.unflatten(add_in_order(trees.size(like), *messages), like)


def add_in_order(size: int, indices: jax.Array, entries: jax.Array) -> jax.Array:
    """`size` zeros, with a stack of messages added at their indices, first to last.

    Within one scatter, an accelerator adds in any order. Replicas would round differently.
    """

    def add(total: jax.Array, message: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[message[0]].add(message[1]), None

    zeros = vary(jnp.zeros(size, entries.dtype), varying_axes((indices, entries)))
    total, _ = lax.scan(add, zeros, (indices, entries), unroll=len(indices) <= 8)
    return total
