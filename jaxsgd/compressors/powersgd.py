"""Low-rank messages."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor, Exchange
from jaxsgd.errors import UsageError, check_whole
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class powersgd(Compressor):
    """Sends each n x m matrix as two factors of rank k, in two all-reduces: 4k(n + m) bytes.

        P = orth(mean_j M_j Q);  Q_i = M_i^T P;  Q <- mean_j Q_j;  q_i = P Q_i^T

    Q is kept as the next step's warm start. A leaf is a matrix whose columns are its last axis.
    Vectors, and matrices that would not halve, are averaged exactly.

    Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression", 2019.

    Example:
      >>> try_scheme(allreduce(powersgd(rank=1)))
      error 0.005, 32,900 bytes sent
    """

    rank: int
    error_feedback: bool = True

    def __post_init__(self) -> None:
        check_whole("rank", self.rank)

    def init(self, values: Tree, workers: Workers) -> list[jax.Array]:
        return self.first_factors(values, workers.key)

    def first_factors(self, values: Tree, key: jax.Array) -> list[jax.Array]:
        matrices = [_matrix(leaf) for leaf in jax.tree.leaves(values) if self._shrinks(leaf)]
        shapes = [jax.ShapeDtypeStruct((m.shape[1], self.rank), m.dtype) for m in matrices]
        draws = jax.random.normal(key, (trees.size(shapes),))
        return trees.unflatten(draws, shapes) if shapes else []

    def exchange(self, values: Tree, state: list[jax.Array], workers: Workers) -> Exchange:
        chosen = list(map(self._shrinks, jax.tree.leaves(values)))
        leaves, with_leaves = trees.pick(values, chosen)
        matrices = list(map(_matrix, leaves))

        products = [_product(m, q) for m, q in zip(matrices, state, strict=True)]
        averaged = self.mean(with_leaves(products), workers)
        products, with_averaged = trees.pick(averaged, chosen)
        bases = list(map(_orthonormal, products))
        mine = [_product(p.T, m).T for m, p in zip(matrices, bases, strict=True)]
        shared = self.mean(mine, workers)

        def expand(factors: list[jax.Array], put_back: Callable[[Tree], Tree]) -> Tree:
            parts = zip(bases, factors, leaves, strict=True)
            return put_back([_outer(p, q).reshape(x.shape).astype(x.dtype) for p, q, x in parts])

        state = list(map(_warm_start, shared, state))
        return Exchange(expand(shared, with_averaged), expand(mine, with_leaves), state)

    def check_encodes(self, needed_by: str) -> None:
        raise UsageError(
            f"{needed_by} needs each worker's own message, and powersgd has none; try sign()"
        )

    def mean(self, tree: Tree, workers: Workers) -> Tree:
        return workers.mean(tree)

    def _shrinks(self, leaf: jax.Array) -> bool:
        if leaf.ndim < 2:
            return False
        return 2 * self.rank * (leaf.size // leaf.shape[-1] + leaf.shape[-1]) < leaf.size


def _matrix(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(-1, leaf.shape[-1])


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")  # by default, accelerators round the operands


def _outer(p: jax.Array, q: jax.Array) -> jax.Array:
    """P Q^T. At a low rank, as a sum that fuses into whatever reads it."""
    if p.shape[1] > 4:
        return _product(p, q.T)
    return sum(jnp.outer(a, b) for a, b in zip(p.T, q.T, strict=True))  # type: ignore[return-value]


def _warm_start(new: jax.Array, old: jax.Array) -> jax.Array:
    """A column that is all zero, or not finite, would stay so for good."""
    return jnp.where((new.any(0) & jnp.isfinite(new).all(0))[None], new, old)


def _orthonormal(columns: jax.Array) -> jax.Array:
    basis, triangle = jnp.linalg.qr(columns)
    return jnp.where(jnp.diagonal(triangle)[None] < 0, -basis, basis)
