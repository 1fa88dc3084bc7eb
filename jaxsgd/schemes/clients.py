"""Clients that take turns on the workers, and what each keeps while it rests."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import UsageError
from jaxsgd.shuffling import shuffled
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class Cohorts:
    """In each round of `every` steps, clients are drawn uniformly, without replacement.

    What resting clients keep stands in a table: worker j has the rows of clients j, j + N, ...
    """

    every: int

    def client(self, workers: Workers) -> jax.Array:
        """The one that this worker plays on this step."""
        return self._cohort(self._round(workers), workers)[workers.index]

    def first_table(self, kept: Tree, workers: Workers) -> Tree:
        """Zeros for each client, shaped as `kept`. None if no client ever rests."""
        if workers.clients == workers.size or not jax.tree.leaves(kept):
            return None
        if jax.process_count() > 1:
            raise UsageError(
                "what sampled clients keep, such as scaffold's controls or a residual, would move "
                "between hosts; use one process, or set clients to the number of workers"
            )
        rows = -(-workers.clients // workers.size)
        return jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape), leaf.dtype), kept)

    def change(self, kept: Tree, table: Tree, workers: Workers) -> tuple[Tree, Tree]:
        """At a round's end: what this worker's next client has kept, and the new table."""
        if table is None:
            return kept, None
        ending = self._round(workers)
        rows = len(jax.tree.leaves(table)[0])
        listed_here = jnp.arange(rows) * workers.size + workers.index
        played_by = listed_here[:, None] == self._cohort(ending, workers)[None]
        next_rows, holders = jnp.divmod(self._cohort(ending + 1, workers), workers.size)
        with workers.uncounted():  # a real client keeps its state, and sends nothing for that
            returning = jax.tree.map(lambda x: x[played_by.argmax(1)], workers.gather(kept))
            table = jax.vmap(trees.where)(played_by.any(1), returning, table)
            return workers.look_up(table, holders, next_rows), table

    def _round(self, workers: Workers) -> jax.Array:
        return (workers.step - 1) // self.every

    def _cohort(self, round: jax.Array, workers: Workers) -> jax.Array:
        everyone = jnp.arange(workers.size, dtype=jnp.int32)
        if workers.clients == workers.size:
            return everyone
        return shuffled(workers.run_key(round * self.every + 1), everyone, workers.clients)
