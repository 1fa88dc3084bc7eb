"""Averages that leave out each entry's extremes, so that a few bad workers cannot move them far."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd.averages.base import Average
from jaxsgd.errors import check_whole

_MOST_SWAPPED = 16  # rows; the swaps grow with the square of their number


@dataclasses.dataclass(frozen=True)
class median(Average):
    """The median of each entry. All workers that take part count alike.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.

    Example:
      >>> median().combine(jnp.array([[1.0], [2.0], [99.0]]), weights=jnp.ones(3)).tolist()
      [2.0]
    """

    def combine(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        return _middle(rows, weights > 0, trim=len(rows))


@dataclasses.dataclass(frozen=True)
class trimmed_mean(Average):
    """The mean of each entry without its `trim` lowest and `trim` highest values.

    All workers that take part count alike.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", 2018.

    Example:
      >>> rows = jnp.array([[0.0], [1.0], [2.0], [99.0]])
      >>> trimmed_mean(1).combine(rows, weights=jnp.ones(4)).tolist()
      [1.5]
    """

    trim: int

    def __post_init__(self) -> None:
        check_whole("trim", self.trim, least=0)

    def check(self, size: int) -> None:
        check_whole(f"with {size} workers, trim", self.trim, least=0, most=(size - 1) // 2)

    def combine(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        return _middle(rows, weights > 0, self.trim)


def _middle(rows: jax.Array, takes_part: jax.Array, trim: int) -> jax.Array:
    """Trims less where nothing would be left. NaN counts as the highest value."""
    count = takes_part.sum()
    dropped = jnp.clip((count - 1) // 2, 0, trim)
    ordered = _sorted(jnp.where(takes_part[:, None] & ~jnp.isnan(rows), rows, jnp.inf))
    ranks = jnp.arange(len(rows))
    is_kept = (dropped <= ranks) & (ranks < count - dropped)
    total = jnp.where(is_kept[:, None], ordered, 0).sum(0)
    return total / jnp.maximum(is_kept.sum(), 1).astype(total.dtype)


def _sorted(rows: jax.Array) -> jax.Array:
    """Each column. Neighbouring rows swap whole, which for a few is much faster than XLA's sort."""
    if len(rows) > _MOST_SWAPPED:
        return jnp.sort(rows, axis=0)
    ordered = list(rows)
    for sweep in range(len(ordered)):
        for low in range(sweep % 2, len(ordered) - 1, 2):
            pair = ordered[low : low + 2]
            ordered[low : low + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return jnp.stack(ordered)
