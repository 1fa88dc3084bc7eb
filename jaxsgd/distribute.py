"""`distribute`: an optax optimizer and a scheme make a distributed optimizer."""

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
from jaxsgd.errors import UsageError, check_kind, check_optimizer, check_whole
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


@dataclasses.dataclass(frozen=True)
class Stepper:
    """One worker's step: the phases of a scheme around the base optimizer."""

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
        state = State(jnp.int32(0), seed, self.optimizer.init(params), (), Traffic.zero(self.size))
        remembered = self.scheme.init(self._replica(params, state), self._workers(state, step=0))
        # Copies, because a buffer that the parameters share could not be donated twice.
        state = state._replace(scheme=jax.tree.map(jnp.array, remembered))
        return vary(state, varying_axes(params))

    def view(self, params: Tree, state: State) -> tuple[Replica, Workers]:
        """What the scheme sees at the start of the next step."""
        return self._replica(params, state), self._workers(state, step=state.step + 1)

    def step(self, gradient: Tree, state: State, params: Tree, **extra: Any) -> tuple[Tree, State]:
        """The new parameters and state."""
        me, workers = self.view(params, state)
        _check_not_summed(gradient, params, workers)
        me = me.replace(client_size=jnp.asarray(extra.pop("client_size", 1)))
        active = self.scheme.active(me, workers)
        zeros = trees.zeros_like(gradient)
        me = workers.own(me.replace(gradient=trees.where(active, gradient, zeros)))
        me = self.scheme.on_gradient(me, workers)
        stepped = self.optimizer.update(me.gradient, me.optimizer_state, me.params, **extra)
        update, optimizer_state = trees.where(active, stepped, (zeros, me.optimizer_state))
        me = me.replace(update=update, optimizer_state=optimizer_state)
        me = self.scheme.before_update(me, workers)
        me = me.replace(params=optax.apply_updates(me.params, me.update))
        me = self.scheme.after_update(me, workers)
        state = State(state.step + 1, state.seed, me.optimizer_state, me.state, workers.traffic)
        return workers.own((me.params, state))

    def report(self, params: Tree, state: State) -> tuple[Tree, dict[str, jax.Array]]:
        """This worker's share of the result, and of the scheme's figures."""
        me = self._replica(params, state)
        return self.scheme.result(me), self.scheme.metrics(me)

    def blank(self) -> Replica:
        """A replica that holds nothing, for asking a scheme about a step ahead of time."""
        return Replica(None, None, self.optimizer.init, None)

    def _replica(self, params: Tree, state: State) -> Replica:
        return Replica(params, state.optimizer, self.optimizer.init, state.scheme)

    def _workers(self, state: State, step: ArrayLike) -> Workers:
        given = {"seed": state.seed, "traffic": state.traffic, "clients": self.clients}
        return Workers(self.size, self.axis_name, step=step, **given)  # type: ignore[arg-type]


class Distributed(optax.GradientTransformationExtraArgs):
    """An ordinary optax transformation, which can also sum up a stack of workers."""

    stepper: Stepper

    def client(self, params: Tree, state: State) -> jax.Array:
        """The client whose batch this worker's next step takes. Call it beside `update`."""
        return self.stepper.scheme.client(*self.stepper.view(params, state))

    def result(self, params: Tree, state: State) -> Tree:
        """The trained model: the workers' mean, or the scheme's shared copy."""
        return self._report(params, state)[0]

    def metrics(self, params: Tree, state: State) -> dict[str, jax.Array]:
        """The scheme's own figures, averaged over workers."""
        return self._report(params, state)[1]

    def _report(self, params: Tree, state: State) -> tuple[Tree, dict[str, jax.Array]]:
        if jnp.shape(state.step) != (self.stepper.size,):
            raise UsageError(f"pass all {self.stepper.size} workers, stacked on a leading axis")
        return jax.tree.map(lambda x: x.mean(0), jax.vmap(self.stepper.report)(params, state))


def distribute(
    optimizer: optax.GradientTransformation,
    scheme: Scheme,
    workers: int,
    axis_name: Hashable = "workers",
    *,
    clients: int | None = None,
    seed: int = 0,
) -> Distributed:
    """Turns an optax optimizer into one whose workers communicate by `scheme`.

    `init` gives one worker's state, and needs no axis. `update` runs under `pmap`, `shard_map`,
    `vmap` or `spread`, where each worker holds its own parameters and state.

    Args:
      optimizer: any optax optimizer. `apply_if_finite` and its like belong in here: outside,
        one worker could skip a collective.
      scheme: what is exchanged, and when.
      workers: the number of workers.
      axis_name: the name of the axis that they lie along.
      clients: the population from which a federated scheme samples; by default, the workers.
      seed: for schemes that draw random numbers.
    """
    check_optimizer("optimizer", optimizer)
    check_whole("seed", seed, least=0)
    stepper = Stepper(optax.with_extra_args_support(optimizer), scheme, workers, axis_name, clients)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, State]:
        if params is None:
            raise UsageError("a scheme needs the parameters: call update(grads, state, params)")
        new_params, state = stepper.step(updates, state, params, **extra)
        return trees.subtract(new_params, params), state

    transformation = Distributed(lambda params: stepper.init(params, seed), update)
    transformation.stepper = stepper
    return transformation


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
