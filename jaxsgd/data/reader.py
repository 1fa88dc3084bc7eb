"""Reading one worker's source, and finding the same place in it again."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxsgd import trees
from jaxsgd.data.arrays import Pair
from jaxsgd.data.dataset import Split
from jaxsgd.data.iterators import as_batch, joined
from jaxsgd.errors import UsageError

SavedPlace = dict[str, Any]  # a `Place` as JSON values


class Place(NamedTuple):
    """Where a reader stands."""

    batch: Split  # the one that it is taking examples from
    taken: int  # of that batch's examples
    earlier: int  # the batches before that one, since the source was opened
    state: Any  # what a source that can seek said just before that batch

    def saved(self) -> SavedPlace:
        is_bytes = isinstance(self.state, bytes)
        return {
            "fingerprint": trees.fingerprint(self.batch),
            "taken": self.taken,
            "earlier": self.earlier,
            "state": self.state.decode("latin-1") if is_bytes else self.state,
            "is_bytes": is_bytes,
        }


class Reader:
    """Cuts a source's batches to any size. A source can seek if it has Grain's `get_state`."""

    def __init__(self, open_source: Callable[[], Iterator[Pair]]) -> None:
        self._open_source = open_source
        self._source: Any = open_source()
        self.place: Place | None = None

    @property
    def can_seek(self) -> bool:
        return hasattr(self._source, "get_state") and hasattr(self._source, "set_state")

    def take(self, count: int) -> Split:
        pieces = []
        while count:
            place = self.place
            if place is None or place.taken >= place.batch.size:
                place = self._next_batch(earlier=0 if place is None else place.earlier + 1)
            pieces.append(place.batch.take(slice(place.taken, place.taken + count)))
            self.place = place._replace(taken=place.taken + pieces[-1].size)
            count -= pieces[-1].size
        return joined(pieces)

    def go_to(self, saved: SavedPlace) -> bool:
        """By seeking, or else by reading up to there. Says whether the batch there is the same."""
        state = saved["state"]
        if self.can_seek and state is not None:
            self._source.set_state(state.encode("latin-1") if saved["is_bytes"] else state)
        else:
            for _ in range(saved["earlier"]):
                next(self._source, None)
        self.place = self._next_batch(saved["earlier"])._replace(taken=saved["taken"])
        return trees.fingerprint(self.place.batch) == saved["fingerprint"]

    def _next_batch(self, earlier: int) -> Place:
        state = self._source.get_state() if self.can_seek else None
        pair = next(self._source, None)
        if pair is not None:
            return Place(as_batch(pair), taken=0, earlier=earlier, state=state)
        if not earlier:
            raise UsageError("it gives no batch when it is opened again")
        self._source = self._open_source()
        return self._next_batch(earlier=0)
