"""Getting the batches of each worker's own source to the devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.comm.placement import Layout
from jaxsgd.data.dataset import Dataset, Split
from jaxsgd.data.iterators import Iterators
from jaxsgd.data.reader import Place, Reader
from jaxsgd.errors import RunError, UsageError, describe_failure
from jaxsgd.training.feeds import Block, Feed, Flat
from jaxsgd.training.supplies import Ahead, Places

_MOST_STEPS = 32  # in a block: the first step waits for a whole one


class Iterated(Ahead):
    """A host reads only the sources of its own workers. All workers count as equally large."""

    def __init__(
        self,
        sources: Iterators,
        dataset: Dataset,
        layout: Layout,
        *,
        examples: int,
        seed: int,
        steps: int,
    ) -> None:
        self._like = dataset.train.like(examples)
        super().__init__(trees.nbytes(self._like) * layout.slots, min(steps, _MOST_STEPS))
        self._open = functools.partial(sources.open, workers=layout.workers, seed=seed)
        self._dataset = dataset
        self._layout = layout
        self._steps = steps
        self._read_steps = 0
        self._readers: dict[int, Reader] = {}
        self._places: dict[int, dict[int, Place]] = {}  # after each step, those of the workers

    def sample(self) -> Feed:
        return self._placed(self._blank())

    def places(self, done: int) -> Places:
        return {str(worker): place.saved() for worker, place in self._places[done].items()}

    def resume(self, done: int, places: Places, say: Callable[[str], None]) -> bool:
        self._read_steps = done
        workers = self._layout.local_workers
        if not all(self._reader(worker).can_seek for worker in workers):
            say("The data's sources cannot seek, so each is read again up to where it was")
        are_same = []
        for worker in workers:
            with _blaming(worker):
                are_same.append(self._reader(worker).go_to(places[str(worker)]))
        return all(are_same)

    def reading(self, number: int) -> Callable[[], Block]:
        return functools.partial(self._read, number)

    def _read(self, number: int) -> Block:
        first = number * self.block_steps  # the steps before this block
        # The block before may still be trained on, and a checkpoint may follow any of its steps.
        kept_from = first - self.block_steps
        self._places = {step: p for step, p in self._places.items() if step >= kept_from}
        block = self._blank()
        for step in range(self._read_steps + 1, min(first + self.block_steps, self._steps) + 1):
            places = {}
            for row, worker in enumerate(self._layout.local_workers):
                batch, places[worker] = self._take(worker)
                for slots, array in zip(*map(jax.tree.leaves, (block, batch)), strict=True):
                    slots[row, step - first - 1] = array
            self._places[step] = places
            self._read_steps = step
        return self._placed(block)

    def _take(self, worker: int) -> tuple[Split, Place]:
        with _blaming(worker):
            reader = self._reader(worker)
            batch = reader.take(self._like.size)
            self._check(batch)
        assert reader.place is not None
        return batch, reader.place

    def _check(self, batch: Split) -> None:
        """Later batches must be like the first ones, on which the model and the loss were tried."""
        found, wanted = (
            jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", tuple(split))
            for split in (batch.like(1), self._like)
        )
        if found != wanted:
            raise UsageError(
                f"its examples have become {found}, and were {wanted}; pad or cast them"
            )
        classes = len(self._dataset.classes)
        if classes and batch.targets.max() >= classes:
            raise UsageError(
                f"it gives the label {batch.targets.max()}, and the model has {classes} classes; "
                "give from_iterators classes="
            )
        floats = trees.floats(batch).leaves
        if not self._dataset.holes and not all(
            np.isfinite(np.asarray(leaf)).all() for leaf in floats
        ):
            raise UsageError("it gives NaN or infinity; fill or drop such examples")

    def _reader(self, worker: int) -> Reader:
        if worker not in self._readers:
            self._readers[worker] = Reader(functools.partial(self._open, worker))
        return self._readers[worker]

    def _blank(self) -> Split:
        leading = len(self._layout.local_workers), self.block_steps
        return jax.tree.map(lambda x: np.zeros((*leading, *x.shape), x.dtype), self._like)

    def _placed(self, examples: Split) -> Block:
        layout = self._layout

        def on_device(device: int) -> Block:
            own = Flat.of(examples.take(layout.local_rows(device)), leading=3)
            return Block(own, np.ones(layout.workers, np.int32))

        return layout.place(on_device)


@contextlib.contextmanager
def _blaming(worker: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code can raise anything
        raise RunError(f"worker {worker}'s source failed: {describe_failure(error)}") from error
