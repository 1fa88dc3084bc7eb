"""Permutes that go both ways, as all-reduces within pairs of devices.

In a permute on Gloo, a host that is late asks for its message behind the data that it sends. On a
slow link the two directions then take turns. An all-reduce fills the link, but takes two round
trips in place of one, so it is for hosts that are near each other.
"""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Pairs = list[tuple[int, int]]  # (sender, receiver)

hosts_are_near = False  # `connect` sets this, alike on all hosts


class Matching(NamedTuple):
    """For each device: its partner, and the permute whose message it sends there."""

    partners: np.ndarray
    sent: np.ndarray


def matchings(permutes: list[Pairs], devices: int) -> list[Matching] | None:
    """As many as there are permutes, with the same links; None if that cannot be found."""
    links = collections.defaultdict(list)
    for number, pairs in enumerate(permutes):
        for pair in pairs:
            links[pair].append(number)
    found = [Matching(*np.full((2, devices), -1)) for _ in permutes]
    for a, b in sorted(link for link in links if link[0] < link[1]):
        for there, back in zip(links[a, b], links.get((b, a), []), strict=False):
            free = next((m for m in found if m.partners[a] == m.partners[b] == -1), None)
            if free is None:
                return None
            free.partners[[a, b]] = b, a
            free.sent[[a, b]] = there, back
    return found if all((matching.partners >= 0).all() for matching in found) else None


def exchange(vectors: list[jax.Array], axis: Hashable, found: list[Matching]) -> list[jax.Array]:
    """What each permute would bring, to the bit."""
    me = lax.axis_index(axis)

    def choose(table: np.ndarray, options: list[jax.Array]) -> jax.Array:
        return lax.select_n(jnp.asarray(table, jnp.int32)[me], *options)

    # Whole numbers wrap around, so taking one's own from a sum leaves exactly the partner's.
    bits = [vector.view(f"uint{8 * vector.dtype.itemsize}") for vector in vectors]
    arrived = []
    for partners, sent in found:
        own = choose(sent, bits)
        groups = [[a, int(b)] for a, b in enumerate(partners) if a < b]
        arrived.append(_sum_within(own, axis, groups) - own)
    heard = np.array([sent[partners] for partners, sent in found])
    return [
        choose((heard == number).argmax(0), arrived).view(vector.dtype)
        for number, vector in enumerate(vectors)
    ]


def _sum_within(bits: jax.Array, axis: Hashable, groups: list[list[int]]) -> jax.Array:
    """JAX has no rule for groups under a `vmap`, though a sum does not care about further axes."""
    total = jax.custom_batching.custom_vmap(
        functools.partial(lax.psum, axis_name=axis, axis_index_groups=groups)
    )
    total.def_vmap(lambda _, is_batched, stack: (_sum_within(stack, axis, groups), is_batched[0]))
    return total(bits)
