"""`Workers`: the one object through which a scheme talks, and which counts what it sends."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jaxsgd import trees
from jaxsgd.axes import Axes, shared, vary, varying_axes
from jaxsgd.errors import UsageError
from jaxsgd.traffic import Traffic, advance
from jaxsgd.trees import Tree

T = TypeVar("T")


class Workers:
    """All workers, as one of them sees them during one step.

    Every method takes any pytree, and sends its leaves together.

    Attributes:
      size: the number of workers, N.
      clients: the population that they stand for, which is N unless a scheme samples.
      step: the step under way, counted from 1.
      traffic: the byte counters, with everything sent through this object added.
    """

    def __init__(
        self,
        size: int,
        axis_name: Hashable = "workers",
        *,
        step: ArrayLike = 0,
        seed: ArrayLike = 0,
        traffic: Traffic | None = None,
        clients: int | None = None,
    ) -> None:
        self.size, self.clients = size, clients or size
        self.step, self._seed = shared((jnp.asarray(step), jnp.asarray(seed)))
        self.traffic = Traffic.zero(size) if traffic is None else traffic
        self._axis_name = axis_name
        self._trace = get_opaque_trace_state()
        self._stream: tuple[int, ...] = ()
        self._widened: dict[int, tuple[jax.Array, Any]] = {}  # by id: the array, its stored type
        self._rounds_asked: list[tuple[int, int]] | None = None  # a list only while `closing`

    @property
    def index(self) -> jax.Array:
        """This worker's number, from 0 to N - 1."""
        return self._axes.index

    @property
    def key(self) -> jax.Array:
        """A random key that is new on each step, and the same for all workers."""
        streams = (np.uint32(2**31 + number) for number in self._stream)  # unlike any step
        root = functools.reduce(jax.random.fold_in, streams, jax.random.key(self._seed))
        return jax.random.fold_in(root, self.step)

    def run_key(self, step: ArrayLike) -> jax.Array:
        """A key for any step, which is the same for all workers and all members of a chain."""
        return jax.random.fold_in(jax.random.key(self._seed), step)

    @contextlib.contextmanager
    def stream(self, number: int) -> Iterator[None]:
        """Makes `key` and `own_key` independent of those of any other number. 0 changes nothing."""
        outer = self._stream
        self._stream = (*outer, number) if number else outer
        yield
        self._stream = outer

    @property
    def own_key(self) -> jax.Array:
        """A random key that is new on each step, and differs between workers."""
        return jax.random.fold_in(self.key, ~self.index)

    def sum(self, tree: Tree) -> Tree:
        """The sum over workers: an all-reduce."""
        return self._axes.sum(self._count(tree, self._all_reduce, 1))

    def mean(self, tree: Tree) -> Tree:
        """The mean over workers: an all-reduce."""
        tree = jax.tree.map(_as_float, tree)
        return self._send(self._axes.mean, tree, self._all_reduce, 1)

    def broadcast(self, tree: Tree, source: jax.Array | int) -> Tree:
        """The tree of worker `source`, which may change from step to step: a masked all-reduce."""
        return self._send(lambda x: self._axes.broadcast(x, source), tree, self._all_reduce, 1)

    def gather(self, tree: Tree) -> Tree:
        """Every worker's tree, along a new leading axis: an all-gather."""
        return self._send(self._axes.gather, tree, self.size - 1, self.size)

    def permute(
        self, tree: Tree, sources: Sequence[int] | np.ndarray, needed: np.ndarray | bool = True
    ) -> Tree:
        """For worker i, the tree of worker `sources[i]`; or any worker's, unless `needed[i]`."""
        sources, everyone = np.asarray(sources), np.arange(self.size)
        if not np.array_equal(np.sort(sources), everyone):
            raise UsageError(f"sources must name each of {self.size} workers once, not {sources}")
        if np.array_equal(sources, everyone):
            return tree
        return self._send(lambda x: self._axes.permute(x, sources, needed), tree, 1, self.size)

    def shift(self, tree: Tree, offset: int) -> Tree:
        """For worker i, the tree of worker (i + offset) mod N."""
        return self.permute(tree, (np.arange(self.size) + offset) % self.size)

    def look_up(self, table: Tree, holders: jax.Array, rows: jax.Array) -> Tree:
        """For worker i, row `rows[i]` of worker `holders[i]`'s table: a masked all-reduce."""
        wanted = jax.tree.map(lambda leaf: leaf[rows], table)
        self._count(wanted, self._all_reduce, 1)
        found = self._axes.broadcast(self.own(table), holders, rows)
        return jax.tree.map(lambda leaf: leaf[self.index], found)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """For what only a simulation moves, and a real deployment would not send."""
        traffic = self.traffic
        yield
        self.traffic = traffic

    def note_widened(self, wide: Tree, stored: Tree) -> None:
        """Lets these very arrays travel in the 16 bits that their leaves are `stored` in.

        What a scheme computes from them, such as a sum or a difference, travels as it is.
        """

        def note(leaf: jax.Array | None, source: Any) -> None:
            if leaf is not None and jax.typeof(source).dtype.itemsize == 2:
                self._widened[id(leaf)] = leaf, source.dtype

        jax.tree.map(note, wide, stored, is_leaf=lambda leaf: leaf is None)

    def message_bytes(self, tree: Tree) -> int:
        """The size of `tree` in any collective but `sum`."""
        return trees.nbytes(self._narrowed(tree))

    def switch(self, index: ArrayLike, branches: Sequence[Callable[[T], T]], value: T) -> T:
        """`branches[index](value)`. Only that branch runs and counts. All must agree on `index`."""
        if len(branches) == 1:
            return branches[0](value)
        self._check_trace()

        outside = jax.tree.leaves(value)

        def run(branch: Callable[[T], T], value: T, traffic: Traffic) -> tuple[T, Traffic]:
            self.traffic, self._trace = traffic, get_opaque_trace_state()
            for outer, inner in zip(outside, jax.tree.leaves(value), strict=True):
                if id(outer) in self._widened:
                    self._widened[id(inner)] = inner, self._widened[id(outer)][1]
            value = branch(value)
            return self.own((value, self.traffic))

        counted = [functools.partial(run, branch) for branch in branches]
        index = shared(jnp.asarray(index, jnp.int32))
        value, self.traffic = lax.switch(index, counted, *self.own((value, self.traffic)))
        self._trace = get_opaque_trace_state()
        return value

    def when(self, condition: ArrayLike, action: Callable[[T], T], value: T) -> T:
        """`action(value)` if `condition` holds, else `value`. All must agree on `condition`."""
        if isinstance(condition, bool):
            return action(value) if condition else value
        return self.switch(condition, [lambda unchanged: unchanged, action], value)

    def due(self, every: int, after: int = 0) -> jax.Array | bool:
        """Whether this step is a multiple of `every`, and later than `after`."""
        if self._rounds_asked is not None:
            self._rounds_asked.append((every, after))
            return self._is_open(every, after)
        return (every == 1 or self.step % every == 0) & (after == 0 or self.step > after)

    def closing(self, action: Callable[[T], T], value: T) -> T:
        """`action(value)`, where `due` holds for the rounds that this step has left open.

        If none of the rounds that `action` asks about is open, this is `value`.
        """
        asked = self._rounds_asked = []
        with self.uncounted():  # only to hear what it asks; the compiler drops the unused result
            action(value)
        any_open: jax.Array | bool = False
        for every, after in asked:
            any_open |= self._is_open(every, after)
        value = self.when(any_open, action, value)
        self._rounds_asked = None
        return value

    def adjust_payload(self, nbytes: int, times: jax.Array | int = 1) -> None:
        """Adds `nbytes * times` to this worker's `payload_bytes`; negative to leave padding out."""
        self._check_trace()
        self.traffic = self.traffic._replace(payload=advance(self.traffic.payload, nbytes, times))

    def alone(self) -> "Workers":
        """A group of one on the same step, whose collectives send nothing."""
        single = Workers(1, step=self.step, seed=self._seed)
        single._axes, single._stream = Axes(None, 1), self._stream
        return single

    def own(self, tree: T) -> T:
        """Marks values as differing between workers, for `shard_map`'s type checks."""
        return vary(tree, varying_axes(self.index))

    @functools.cached_property
    def _axes(self) -> Axes:
        return Axes.find(self._axis_name, self.size)

    @property
    def _all_reduce(self) -> int:
        return 2 * (self.size - 1)

    def _is_open(self, every: int, after: int) -> jax.Array | bool:
        return every != 1 and (self.step % every != 0) & (self.step > after)

    def _send(self, collective: Callable[[Tree], Tree], tree: Tree, hops: int, pieces: int) -> Tree:
        tree = jax.tree.map(jnp.asarray, tree)
        return trees.cast_like(collective(self._count(self._narrowed(tree), hops, pieces)), tree)

    def _narrowed(self, tree: Tree) -> Tree:
        def narrow(leaf: jax.Array) -> jax.Array:
            return leaf.astype(self._widened[id(leaf)][1]) if id(leaf) in self._widened else leaf

        return jax.tree.map(narrow, tree)

    def _count(self, tree: Tree, hops: int, pieces: int) -> Tree:
        """Counts a message, and returns it. In each hop, all workers send `pieces` of its size."""
        tree = self.own(jax.tree.map(jnp.asarray, tree))
        nbytes, buffers = trees.nbytes(tree), len({x.dtype.itemsize for x in jax.tree.leaves(tree)})
        self.adjust_payload(nbytes)
        self.traffic = self.traffic._replace(
            sent=advance(self.traffic.sent, hops * pieces * nbytes),
            rounds=advance(self.traffic.rounds, hops * buffers),
        )
        return tree

    def _check_trace(self) -> None:
        if get_opaque_trace_state() != self._trace:
            raise UsageError(
                "bytes cannot be counted inside a scheme's own lax.cond, scan, jit or vmap; "
                "branch with workers.when or workers.switch"
            )


def _as_float(leaf: ArrayLike) -> jax.Array:
    """The mean of counts or flags is seldom a whole number."""
    leaf = jnp.asarray(leaf)
    return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)
