"""One worker's step: the phases of a scheme around the base optimizer."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from scipy.sparse import coo_array, csgraph

from jaxsgd import trees
from jaxsgd.axes import vary, varying_axes
from jaxsgd.errors import UsageError, check_kind, check_whole
from jaxsgd.leaves import Leaves
from jaxsgd.momentum import Momentum
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.traffic import Traffic
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class State(NamedTuple):
    """One worker's state."""

    step: jax.Array  # the number of steps done
    seed: jax.Array
    optimizer: optax.OptState
    scheme: Tree
    traffic: Traffic


class Held(NamedTuple):
    """What one worker holds between steps, in the types that the user chose."""

    params: Tree
    state: State
    statistics: Tree = None
    client_size: Any = 1


@dataclasses.dataclass(frozen=True)
class Stepper:
    """A base optimizer and a scheme, for a number of workers."""

    optimizer: optax.GradientTransformationExtraArgs
    scheme: Scheme
    size: int
    axis_name: Hashable
    clients: int | None = None

    def __post_init__(self) -> None:
        check_kind("scheme", self.scheme, Scheme, "gossip(ring())")
        check_whole("workers", self.size)
        if self.clients not in (None, self.size):
            check_whole(f"with {self.size} workers, clients", self.clients, least=self.size)
            if not self.scheme.owns("client"):
                raise UsageError(
                    f"clients={self.clients} needs a scheme that samples them: fedavg or scaffold"
                )
        self.scheme.check(self.size)
        _check_connected(self.scheme, self.size)

    def init(self, params: Tree, seed: ArrayLike) -> State:
        params, seed = jax.tree.map(jnp.asarray, params), jnp.asarray(seed, jnp.uint32)
        if not any(map(trees.is_float, jax.tree.leaves(params))):
            raise UsageError("the parameters hold no floating-point number, so none can be trained")
        optimizer_state = self.optimizer.init(Leaves.of(params).for_optimizer(params))
        state = State(jnp.int32(0), seed, optimizer_state, (), Traffic.zero(self.size))
        remembered = self.scheme.init(self._replica(Held(params, state)), self.workers(state, 0))
        # Copies, because a buffer that the parameters share could not be donated twice.
        state = state._replace(scheme=jax.tree.map(jnp.array, remembered))
        return vary(state, varying_axes(params))

    def workers(self, state: State, step: ArrayLike) -> Workers:
        given = {"seed": state.seed, "traffic": state.traffic, "clients": self.clients}
        return Workers(self.size, self.axis_name, step=step, **given)  # type: ignore[arg-type]

    def view(self, held: Held) -> tuple[Replica, Workers]:
        """What the scheme sees at the start of the next step."""
        return self._replica(held), self.workers(held.state, held.state.step + 1)

    def step(self, held: Held, gradient: Tree, **extra: Any) -> Held:
        """`extra` goes to the base optimizer."""
        leaves, scheme = Leaves.of(held.params), self.scheme
        me, workers = self.view(held)
        wide_gradient = leaves.for_scheme(gradient)
        _check_not_summed(wide_gradient, me.params, workers)
        active, zeros = scheme.active(me, workers), trees.zeros_like(wide_gradient)
        me = workers.own(me.replace(gradient=trees.where(active, wide_gradient, zeros)))
        workers.note_widened((me.params, me.gradient), (held.params, gradient))

        before, me = me.state, scheme.on_gradient(me, workers)
        gradient = workers.own(leaves.from_scheme(me.gradient))
        params = workers.own(leaves.from_scheme(me.params))
        update, stepped = self.optimizer.update(gradient, me.optimizer_state, params, **extra)
        # The optimizer has met any bad gradient, to skip it or to diverge. Nothing else keeps it.
        me = me.replace(
            gradient=_finite_or(zeros, me.gradient),
            state=_finite_or(before, me.state),
            update=trees.where(active, leaves.for_scheme(update), zeros),
            optimizer_state=trees.where(active, stepped, me.optimizer_state),
        )

        me = scheme.before_update(me, workers)
        me = me.replace(params=workers.own(trees.add(me.params, me.update)))
        workers.note_widened(me.params, held.params)
        return self._held(scheme.after_update(me, workers), workers, held, held.state.step + 1)

    def close(self, held: Held) -> Held:
        """Ends the round that the last step left open, if there is one."""
        me, workers = self._replica(held), self.workers(held.state, held.state.step)
        zeros = trees.zeros_like(me.params)
        me = workers.own(me.replace(gradient=zeros, update=zeros))
        workers.note_widened(me.params, held.params)
        return self._held(self.scheme.close(me, workers), workers, held, held.state.step)

    def sum_up(self, stack: Held) -> tuple[Tree, Tree, dict[str, jax.Array]]:
        """From all workers: the trained parameters, their statistics, and each one's figures."""

        def report(held: Held) -> Any:
            me = self._replica(held)
            weight = jnp.asarray(self.scheme.weight(me), jnp.float32)
            return self.scheme.result(me), me.statistics, weight, self.scheme.metrics(me)

        results, statistics, weights, figures = jax.vmap(report)(stack)
        shares = weights / weights.sum()
        params = jax.tree.map(lambda x: x.mean(0), results)
        statistics = jax.tree.map(lambda x: jax.vmap(jnp.multiply)(shares, x).sum(0), statistics)
        first = jax.tree.map(lambda x: x[0], (stack.params, stack.statistics))
        params, statistics = Leaves.of(first).stored((params, statistics), first)
        return params, statistics, figures

    def blank(self) -> Replica:
        """A replica that holds nothing, for asking a scheme about a step ahead of time."""
        return Replica(None, None, Momentum(self.optimizer.init, Leaves.of(None)), None)

    def _replica(self, held: Held) -> Replica:
        leaves = Leaves.of(held.params)
        return Replica(
            params=leaves.for_scheme(held.params),
            optimizer_state=held.state.optimizer,
            momentum=Momentum(self.optimizer.init, leaves),
            state=held.state.scheme,
            statistics=Leaves.of(held.statistics).for_scheme(held.statistics),
            client_size=held.client_size,
        )

    def _held(self, me: Replica, workers: Workers, before: Held, step: jax.Array) -> Held:
        given = before.params, before.statistics
        params, statistics = Leaves.of(given).stored((me.params, me.statistics), given)
        state = State(step, before.state.seed, me.optimizer_state, me.state, workers.traffic)
        return Held(*workers.own((params, state, statistics)), before.client_size)


def _finite_or(old: Tree, new: Tree) -> Tree:
    """`new`, with the entries of `old` where it is not finite."""

    def choose(old: jax.Array, new: jax.Array) -> jax.Array:
        if new is old or not trees.is_float(jax.typeof(new)):
            return new
        return jnp.where(jnp.isfinite(new), new, old)

    # A scheme may use its state to carry something from one phase to the next.
    return jax.tree.map(choose, old, new) if trees.same_structure(old, new) else new


def _check_connected(scheme: Scheme, size: int) -> None:
    links = scheme.links(size)
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(size, size))
    groups, labels = csgraph.connected_components(graph, directed=False)
    if len(links) and groups > 1:
        raise UsageError(
            f"the topology does not connect {size} workers: they fall into {groups} groups that "
            f"never average (workers 0 and {np.argmax(labels != labels[0])}, for one); "
            "change the topology or the number of workers, or chain it with local_sgd"
        )


def _check_not_summed(gradient: Tree, params: Tree, workers: Workers) -> None:
    """Refuses the gradient of a replicated parameter, which `shard_map` has already summed."""
    tracked = varying_axes(workers.index)
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(params), strict=True)
    if any(tracked - varying_axes(pair) for pair in pairs):
        raise UsageError(
            "the parameters are replicated, so shard_map has already summed their gradients over "
            "workers; give each worker its own copy: stack the parameters and the state on a "
            f"leading axis, and pass them with PartitionSpec({next(iter(tracked))!r})"
        )
