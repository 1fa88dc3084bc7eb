"""Apache SINGA's partial update."""

import dataclasses

import jax

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import check_whole
from jaxsgd.schemes.base import Replica, Scheme


@dataclasses.dataclass(frozen=True)
class partial_average(Scheme):
    """Averages one of B buckets of parameters on each step, in turn. Momentum stays local.

        x_i <- x_i + u_i;  then, in bucket (t - 1) mod B:  x_i <- mean_j x_j

    From Apache SINGA's `backward_and_partial_update`; it has no paper.

    Args:
      bucket_size: a leaf with more entries is a bucket of its own. Others join an open bucket,
        in pytree order, which closes once it has more.

    Example:
      >>> try_scheme(partial_average(bucket_size=50))
      error 0.010, 50,736 bytes sent
    """

    bucket_size: int = 2_097_152

    def __post_init__(self) -> None:
        check_whole("bucket_size", self.bucket_size)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        params = me.params
        sizes = [leaf.size for leaf in jax.tree.leaves(me.params)]
        buckets = self.buckets(sizes)
        for number, bucket in enumerate(buckets):
            leaves, put_back = trees.pick(params, [leaf in bucket for leaf in range(len(sizes))])
            due = len(buckets) == 1 or (workers.step - 1) % len(buckets) == number
            params = put_back(workers.when(due, workers.mean, leaves))
        return me.replace(params=params)

    def buckets(self, sizes: list[int]) -> list[list[int]]:
        """The positions of the leaves in each bucket, in the order in which buckets close."""
        closed = []
        current = []
        for leaf, size in enumerate(sizes):
            if size > self.bucket_size:
                closed.append([leaf])
                continue
            current.append(leaf)
            if sum(sizes[member] for member in current) > self.bucket_size:
                closed.append(current)
                current = []
        return [*closed, current] if current else closed
