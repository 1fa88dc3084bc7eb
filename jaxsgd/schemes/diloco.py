"""Local training with an outer optimizer."""

import dataclasses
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
        mix = (0.5 if self.delay else 0) if self.mix is None else self.mix

        def send(held: tuple[Tree, Fragment]) -> tuple[Tree, Fragment]:
            leaves, (shared, memory, _) = held
            drift = trees.subtract(shared.model, leaves)
            gradient, memory = feedback.average(self.compressor, drift, memory, workers)
            sent = leaves, Fragment(shared, memory, gradient)
            return sent if self.delay else apply(sent)

        def apply(held: tuple[Tree, Fragment]) -> tuple[Tree, Fragment]:
            leaves, (shared, memory, gradient) = held
            shared = shared.stepped(gradient, self.outer)
            pulled = trees.add(trees.scale(shared.model, 1 - mix), leaves, mix)
            leaves = pulled if mix else shared.model
            return leaves, Fragment(shared, memory, gradient if self.delay else None)

        params, fragments = me.params, []
        for number, (chosen, fragment) in enumerate(zip(self._deal(params), me.state, strict=True)):
            leaves, put_back = trees.pick(params, chosen)
            since = workers.step - (number + 1) * self.every // self.fragments
            held = workers.when(since % self.every == 0, send, (leaves, fragment))
            if self.delay:
                held = workers.when((since > 0) & (since % self.every == self.delay), apply, held)
            params = put_back(held[0])
            fragments.append(held[1])
        return me.replace(params=params, state=fragments)

    def result(self, me: Replica) -> Tree:
        model = me.params
        for chosen, fragment in zip(self._deal(model), me.state, strict=True):
            model = trees.pick(model, chosen)[1](fragment.shared.model)
        return model

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        figures = [feedback.metrics(self.compressor, fragment.memory) for fragment in me.state]
        return jax.tree.map(lambda *values: sum(values) / len(values), *figures)

    def _deal(self, params: Tree) -> list[list[bool]]:
        """For each fragment, its leaves: each goes, largest first, to the smallest so far."""
        sizes = [leaf.size for leaf in jax.tree.leaves(params)]
        check_whole(f"with {len(sizes)} leaves, fragments", self.fragments, most=len(sizes))
        loads, homes = [0] * self.fragments, {}
        for leaf in sorted(range(len(sizes)), key=lambda leaf: -sizes[leaf]):
            homes[leaf] = loads.index(min(loads))
            loads[homes[leaf]] += sizes[leaf]
        return [[homes[leaf] == f for leaf in range(len(sizes))] for f in range(self.fragments)]
