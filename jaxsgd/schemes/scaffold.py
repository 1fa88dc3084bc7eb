"""Federated training with control variates."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.feedback import Memory
from jaxsgd.schemes.averaging import Averaging, Combined
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.federated import Federated
from jaxsgd.schemes.outer import Sent, Shared
from jaxsgd.trees import Flag, Tree


class Kept(NamedTuple):
    """What a client keeps between its rounds."""

    control: Tree
    residual: Tree


class ScaffoldState(NamedTuple):
    shared: Shared
    control: Tree  # c
    client_control: Tree  # c_i of the client that this worker plays
    gradients: Tree  # their sum in this round
    resting: Kept | None  # the table of all clients
    compressor: Tree  # its state for the messages about controls


@dataclasses.dataclass(frozen=True)
class scaffold(Federated):
    """Rounds as in `fedavg`, unweighted, with each client's drift taken out of its steps.

        steps use g - c_i + c;  q_i = C(the round's mean g - c_i)
        c_i <- c_i + q_i;  c <- c + (N/clients) mean(q_i)

    A client with no examples adds 0 to both means, and a round with none changes nothing.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.

    Args:
      every: the steps in a round.
      server: any optax optimizer.
      compressor: C, for the progress and for the controls.
      average: in place of both means. A sum of such averages would wander, so q_i is then taken
        from c, and c_i becomes the round's mean g.
      reset: "all" also restarts the optimizer's schedules and counters in each round.

    Example:
      >>> try_scheme(scaffold(every=10))
      error 0.008, 30,240 bytes sent
    """

    def init(self, me: Replica, workers: Workers) -> ScaffoldState:
        zeros = trees.zeros_like(me.params)
        shared = self.outer.init(me.params, workers)
        return ScaffoldState(
            shared=shared,
            control=zeros,
            client_control=zeros,
            gradients=zeros,
            resting=self.cohorts.first_table(Kept(zeros, shared.residual), workers),
            compressor=self._for_controls.init(zeros, workers).compressor,
        )

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        state = me.state._replace(gradients=trees.add(me.state.gradients, me.gradient))
        correction = trees.subtract(state.control, state.client_control)
        return me.replace(gradient=trees.add(me.gradient, correction), state=state)

    def end_round(self, me: Replica, workers: Workers) -> Replica:
        state: ScaffoldState = me.state
        has_trained = self.active(me, workers)
        steps = (workers.step - 1) % self.every + 1  # a run may end before the round does
        mean_gradient = jax.tree.map(lambda total: total / steps, state.gradients)
        base = state.client_control if self.average is None else state.control
        change = trees.masked(has_trained, trees.subtract(mean_gradient, base))

        sent, changes = self._send(me, change, has_trained, workers)
        control = trees.add(state.control, changes.mean, workers.size / workers.clients)
        client_control = trees.add(base, changes.sent if self.average is None else change)
        client_control = trees.where(has_trained, client_control, state.client_control)
        # All zeros say that nobody has trained, without a further message.
        heard = jax.tree.leaves((sent.gradient, changes.mean))
        anyone_trained = jnp.stack([leaf.any() for leaf in heard]).any()
        shared = self.outer.step(sent._replace(has_examples=anyone_trained))

        kept = Kept(client_control, shared.residual)
        kept, resting = self.cohorts.change(kept, state.resting, workers)
        state = ScaffoldState(
            shared=shared.with_residual(kept.residual),
            control=control,
            client_control=kept.control,
            gradients=trees.zeros_like(control),
            resting=resting,
            compressor=changes.memory.compressor,
        )
        return me.replace(state=state)

    def _send(
        self, me: Replica, change: Tree, takes_part: Flag, workers: Workers
    ) -> tuple[Sent, Combined]:
        """The progress and the change of the control: in one message, if neither is compressed."""
        memory = Memory(residual=None, compressor=me.state.compressor)  # c_i does a residual's job
        along = change if self.compressor is None else None
        sent = self.outer.send(
            me.state.shared, me.params, workers, takes_part=takes_part, along=along
        )
        if self.compressor is None:
            return sent, Combined(mean=sent.along, sent=change, memory=memory, along=None)
        with workers.stream(1):
            return sent, self._for_controls.combine(change, memory, workers, takes_part=takes_part)

    @property
    def _for_controls(self) -> Averaging:
        return Averaging(self.compressor and self.compressor.contracting(), self.average)
