"""`distribute`: an optax optimizer and a scheme make a distributed optimizer."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxsgd import trees
from jaxsgd.accumulation import Accumulation, callers_keep_the_step
from jaxsgd.errors import UsageError, check_optimizer, check_whole
from jaxsgd.leaves import Leaves
from jaxsgd.schemes.base import Scheme
from jaxsgd.stepper import Held, State, Stepper
from jaxsgd.trees import Tree


class Distributed(optax.GradientTransformationExtraArgs):
    """An ordinary optax transformation, which can also sum up a stack of workers."""

    stepper: Stepper
    is_given_sizes = False  # whether `update` has been told a `client_size`

    def client(self, params: Tree, state: State) -> jax.Array:
        """The client whose batch this worker's next step takes. Call it beside `update`."""
        return self.stepper.scheme.client(*self.stepper.view(Held(params, state)))

    def close(
        self, params: Tree, state: State, client_size: ArrayLike | None = None
    ) -> tuple[Tree, State]:
        """The stacked parameters and state once the round under way has ended, with its bytes.

        Call it when training stops, since a shared model holds only the rounds that have ended.
        At the end of a round it changes nothing. To train further, go on from the arguments.

        Args:
          client_size: for each worker, what its last `update` was given.
        """
        if client_size is None and self.is_given_sizes:
            raise UsageError("update was given client_size, so close needs each worker's too")
        closed = self._close(self._stack(params, state, 1 if client_size is None else client_size))
        return closed.params, closed.state

    def result(self, params: Tree, state: State) -> Tree:
        """The trained model: the workers' mean, or the scheme's shared copy. See `close`."""
        model, _, _ = self.stepper.sum_up(self._stack(params, state))
        return model

    def metrics(self, params: Tree, state: State) -> dict[str, jax.Array]:
        """The scheme's own figures, averaged over workers."""
        _, _, figures = self.stepper.sum_up(self._stack(params, state))
        return jax.tree.map(lambda x: x.mean(0), figures)

    @functools.cached_property
    def _close(self) -> Callable[[Held], Held]:
        return jax.jit(jax.vmap(self.stepper.close, axis_name=self.stepper.axis_name))

    def _stack(self, params: Tree, state: State, client_size: ArrayLike = 1) -> Held:
        size = self.stepper.size
        if not isinstance(state, State):
            raise UsageError(
                f"pass distribute's own state, which is inside this {type(state).__name__}"
            )
        if jnp.shape(state.step) != (size,):
            raise UsageError(f"pass all {size} workers, stacked on a leading axis")
        return Held(params, state, client_size=jnp.broadcast_to(jnp.asarray(client_size), size))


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
      optimizer: any optax optimizer. If it is a `MultiSteps`, the scheme sees only its real steps.
      scheme: what is exchanged, and when.
      workers: the number of workers.
      axis_name: the name of the axis that they lie along.
      clients: the population from which a federated scheme samples; by default, the workers.
      seed: for schemes that draw random numbers.
    """
    check_optimizer("optimizer", optimizer)
    check_whole("seed", seed, least=0)
    accumulation = Accumulation.within(optimizer)
    base = accumulation.stepping() if accumulation else optax.with_extra_args_support(optimizer)
    stepper = Stepper(base, scheme, workers, axis_name, clients)

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, State]:
        if params is None:
            raise UsageError("a scheme needs the parameters: call update(grads, state, params)")
        transformation.is_given_sizes |= "client_size" in extra
        client_size = extra.pop("client_size", 1)
        everyone, steps = stepper.workers(state, state.step), callers_keep_the_step()
        if accumulation:
            leaves = Leaves.of(params)
            gradient, wide = everyone.own([leaves.for_optimizer(x) for x in (updates, params)])
            updates, accumulated, is_full = accumulation.add(gradient, state.optimizer, wide)
            state, steps = state._replace(optimizer=accumulated), steps & is_full

        def step(pair: tuple[Tree, State]) -> tuple[Tree, State]:
            held = stepper.step(Held(*pair, client_size=client_size), updates, **extra)
            return held.params, held.state

        new_params, state = everyone.when(steps, step, (params, state))
        return jax.tree.map(_change, new_params, params), state

    transformation = Distributed(lambda params: stepper.init(params, seed), update)
    transformation.stepper = stepper
    return transformation


def _change(new: jax.Array, old: jax.Array) -> jax.Array:
    return new - old if trees.is_float(jax.typeof(new)) else jnp.zeros_like(new)
