"""PowerSGD within random groups of workers."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.feedback import Memory
from jaxsgd.compressors.powersgd import powersgd
from jaxsgd.errors import check_choice, check_whole
from jaxsgd.schemes.averaging import Averaging
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.trees import Tree


class GroupState(NamedTuple):
    memory: Memory
    anchor: Tree = None
    factors: Tree = None


@dataclasses.dataclass(frozen=True)
class group_powersgd(Scheme):
    """`allreduce(powersgd(rank))` within groups that are drawn anew on each step.

        g_i <- mean over j in i's group of P Q_j^T

    From the repository msck72/asynchronous_powersgd; it has no paper.

    Args:
      rank: of the factors.
      groups: their number. Their sizes differ by at most 1.
      start: for this many steps, all workers are one group.
      sync_every: after those, all workers sync their parameters on multiples of this step.
      sync: "exact" takes the mean. "difference" sends x_i - a at low rank, for a shared anchor a,
        and workers then agree along P only:  x_i <- x_i + P (Q - Q_i)^T;  a <- a + P Q^T.

    Example:
      >>> try_scheme(group_powersgd(rank=1, start=20)).bytes_sent
      65268
    """

    rank: int
    groups: int = 2
    start: int = 100
    sync_every: int = 21
    sync: str = "exact"

    def __post_init__(self) -> None:
        check_whole("rank", self.rank)
        check_whole("groups", self.groups)
        check_whole("start", self.start, least=0)
        check_whole("sync_every", self.sync_every)
        check_choice("sync", self.sync, "exact", "difference")

    def check(self, size: int) -> None:
        check_whole(f"with {size} workers, groups", self.groups, most=size)

    def init(self, me: Replica, workers: Workers) -> GroupState:
        compressor = powersgd(self.rank)
        memory = Averaging(compressor).init(me.params, workers)
        if self.sync == "exact":
            return GroupState(memory)
        key = jax.random.fold_in(workers.key, 1)
        return GroupState(memory, me.params, compressor.first_factors(me.params, key))

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        def average(compressor: powersgd, held: tuple[Tree, Memory]) -> Tree:
            gradient, memory = held
            return Averaging(compressor).mean(gradient, memory, workers)

        compressors = powersgd(self.rank), _InGroups(self.rank, groups=self.groups)
        branches = [functools.partial(average, compressor) for compressor in compressors]
        held = me.gradient, me.state.memory
        gradient, memory = workers.switch(workers.step > self.start, branches, held)
        return me.replace(gradient=gradient, state=me.state._replace(memory=memory))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        due = workers.due(self.sync_every, after=self.start)
        if self.sync == "exact":
            return me.replace(params=workers.when(due, workers.mean, me.params))

        def sync(held: tuple[Tree, Tree, Tree]) -> tuple[Tree, Tree, Tree]:
            params, anchor, factors = held
            drift = trees.subtract(params, anchor)
            exchange = powersgd(self.rank).exchange(drift, factors, workers)
            params = trees.add(params, trees.subtract(exchange.mean, exchange.sent))
            return params, trees.add(anchor, exchange.mean), exchange.state

        anchor = trees.where(workers.step == self.start, me.params, me.state.anchor)
        params, anchor, factors = workers.when(due, sync, (me.params, anchor, me.state.factors))
        return me.replace(params=params, state=GroupState(me.state.memory, anchor, factors))


@dataclasses.dataclass(frozen=True)
class _InGroups(powersgd):
    groups: int = 1

    def mean(self, tree: Tree, workers: Workers) -> Tree:
        """Groups change too often for a collective each, so one all-reduce has a row for each."""
        members = jax.random.permutation(workers.key, workers.size) * self.groups // workers.size
        mine = members[workers.index]
        blank = jax.tree.map(lambda x: jnp.zeros((self.groups, *x.shape), x.dtype), tree)
        rows = jax.tree.map(lambda zeros, x: zeros.at[mine].set(x), blank, tree)
        totals = workers.sum(rows)
        workers.adjust_payload(trees.nbytes(tree) - trees.nbytes(rows))
        size = (members == mine).sum()
        return jax.tree.map(lambda total: total[mine] / size.astype(total.dtype), totals)
