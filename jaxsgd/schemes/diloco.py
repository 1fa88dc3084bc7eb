"""Local training with an outer optimizer."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

from jaxsgd import trees
from jaxsgd.compressors import feedback
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import UsageError, check_number, check_optimizer, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.outer import Shared
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Fragment(NamedTuple):
    shared: Shared
    memory: feedback.Memory
    pending: Tree  # the outer gradient while it is on its way; None without a delay


Part = tuple[list[jax.Array], Fragment]  # a worker's leaves in a fragment, and its state


@dataclasses.dataclass(frozen=True)
class diloco(Scheme):
    """Workers train alone, and an outer optimizer moves a shared model z, which is the result.

        every H steps:      G = mean_j C(z - x_j)
        `delay` steps on:   z <- z + outer(G);  x_i <- mix x_i + (1 - mix) z

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023,
    and "Streaming DiLoCo with Overlapping Communication", 2025.

    Args:
      every: H.
      outer: any optax optimizer. The inner one keeps its state across rounds.
      compressor: C, with its error feedback.
      fragments: the leaves are dealt into this many parts, which take turns within the H steps.
      delay: simulates sending G while training goes on. It does not overlap them in wall time.
      mix: by default 0 without a delay, and 0.5 with one.
    """

    every: int
    outer: optax.GradientTransformation = optax.sgd(0.7, 0.9, nesterov=True)
    compressor: Compressor | None = None
    fragments: int = 1
    delay: int = 0
    mix: float | None = None

    def __post_init__(self) -> None:
        check_whole("every", self.every)
        check_optimizer("outer", self.outer)
        feedback.check(self.compressor)
        check_whole("fragments", self.fragments)
        if self.every % self.fragments:
            raise UsageError(
                f"fragments must divide every={self.every}, and {self.fragments} does not"
            )
        check_whole("delay", self.delay, least=0, most=self.every // self.fragments - 1)
        if self.mix is not None:
            check_number("mix", self.mix, "[0, 1]")

    def init(self, me: Replica, workers: Workers) -> list[Fragment]:
        def fragment(leaves: Tree) -> Fragment:
            memory = feedback.init(self.compressor, leaves, workers)
            pending = trees.zeros_like(leaves) if self.delay else None
            return Fragment(Shared.first(leaves, self.outer), memory, pending)

        return [fragment(trees.pick(me.params, chosen)[0]) for chosen in self._deal(me.params)]

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def advance(part: Part, since_first: jax.Array) -> Part:
            age = since_first % self.every
            if not self.delay:
                return workers.when(age == 0, lambda p: self._round(p, workers), part)
            part = workers.when(age == 0, lambda p: self._send(p, workers), part)
            return workers.when((since_first > 0) & (age == self.delay), self._apply, part)

        return self._each_fragment(advance, me, workers)

    def close(self, me: Replica, workers: Workers) -> Replica:
        def close(part: Part, since_first: jax.Array) -> Part:
            age = since_first % self.every
            if self.delay:
                on_its_way = (since_first >= 0) & (age < self.delay)
                part = workers.when(on_its_way, self._apply, part)
            is_open = (age != 0) & (workers.step > 0)
            return workers.when(is_open, lambda p: self._round(p, workers), part)

        return self._each_fragment(close, me, workers)

    def result(self, me: Replica) -> Tree:
        model = me.params
        for chosen, fragment in zip(self._deal(model), me.state, strict=True):
            model = trees.pick(model, chosen)[1](fragment.shared.model)
        return model

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        figures = [feedback.metrics(self.compressor, fragment.memory) for fragment in me.state]
        return jax.tree.map(lambda *values: sum(values) / len(values), *figures)

    def _each_fragment(
        self, action: Callable[[Part, jax.Array], Part], me: Replica, workers: Workers
    ) -> Replica:
        """`action` is also given the steps since the fragment was first sent; before that, < 0."""
        params, fragments = me.params, []
        for number, (chosen, fragment) in enumerate(zip(self._deal(params), me.state, strict=True)):
            leaves, put_back = trees.pick(params, chosen)
            since_first = workers.step - (number + 1) * self.every // self.fragments
            leaves, fragment = action((leaves, fragment), since_first)
            params = put_back(leaves)
            fragments.append(fragment)
        return me.replace(params=params, state=fragments)

    def _round(self, part: Part, workers: Workers) -> Part:
        return self._apply(self._send(part, workers))

    def _send(self, part: Part, workers: Workers) -> Part:
        leaves, (shared, memory, _) = part
        drift = trees.subtract(shared.model, leaves)
        gradient, memory = feedback.average(self.compressor, drift, memory, workers)
        return leaves, Fragment(shared, memory, gradient)

    def _apply(self, part: Part) -> Part:
        leaves, (shared, memory, gradient) = part
        shared = shared.stepped(gradient, self.outer)
        mix = (0.5 if self.delay else 0) if self.mix is None else self.mix
        pulled = trees.add(trees.scale(shared.model, 1 - mix), leaves, mix)
        leaves = pulled if mix else shared.model
        return leaves, Fragment(shared, memory, gradient if self.delay else None)

    def _deal(self, params: Tree) -> list[list[bool]]:
        """For each fragment, its leaves: each goes, largest first, to the smallest so far."""
        sizes = [leaf.size for leaf in jax.tree.leaves(params)]
        check_whole(f"with {len(sizes)} leaves, fragments", self.fragments, most=len(sizes))
        loads, homes = [0] * self.fragments, {}
        for leaf in sorted(range(len(sizes)), key=lambda leaf: -sizes[leaf]):
            homes[leaf] = loads.index(min(loads))
            loads[homes[leaf]] += sizes[leaf]
        return [[homes[leaf] == f for leaf in range(len(sizes))] for f in range(self.fragments)]
