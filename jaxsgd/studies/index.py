"""`study.json`: which of a study's folders belong to which entry."""

import contextlib
import dataclasses
import json
from collections.abc import Collection
from pathlib import Path

from jaxsgd.errors import UsageError
from jaxsgd.runs import identity
from jaxsgd.runs.folder import RunFolder, write_whole

STUDY_FILE = "study.json"


@dataclasses.dataclass
class Listing:
    """One entry.

    Attributes:
      runs: the folder of each seed.
      trials: the folder of each combination of a sweep, by its text.
      chosen: the one of those that `runs` use.
      pins: the keys that the entry or the sweep has set.
    """

    label: str
    runs: list[str] = dataclasses.field(default_factory=list)
    trials: dict[str, str] = dataclasses.field(default_factory=dict)
    chosen: str = ""
    pins: list[str] = dataclasses.field(default_factory=lambda: ["scheme"])

    @property
    def folders(self) -> list[str]:
        return [*self.runs, *self.trials.values()]


class Index:
    def __init__(self, home: Path, listings: list[Listing]) -> None:
        self._home = home
        self.listings = {listing.label: listing for listing in listings}
        self._earlier = {listing.label: listing.folders for listing in listings}

    @classmethod
    def read(cls, home: Path) -> "Index":
        try:
            listed = json.loads((home / STUDY_FILE).read_bytes())["entries"]
            return cls(home, [Listing(**entry) for entry in listed])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{home / STUDY_FILE} is damaged; run the study again") from None

    @classmethod
    def read_or_start(cls, home: Path) -> "Index":
        with contextlib.suppress(OSError, UsageError):
            return cls.read(home)
        return cls(home, [])

    def others(self, label: str) -> set[str]:
        """The folders that were listed under other labels only."""
        listed = {folder for folders in self._earlier.values() for folder in folders}
        return listed - set(self._earlier.get(label, ()))

    def keep_comparable(
        self, record: identity.Record, pins: Collection[str], labels: Collection[str]
    ) -> None:
        """Leaves out the earlier entries whose shared settings are not those of `record`.

        `pins` are the keys that its entry has set, and `labels` the entries that will run again.
        """
        for label, listing in list(self.listings.items()):
            folder = RunFolder(self._home / next(iter(listing.runs), ""))
            if label in labels or not listing.runs or not folder.has_run():
                continue
            own = {*pins, *listing.pins, "seed"}
            # These follow from others, which an entry may have set.
            own |= {"steps"} if own & {"epochs", "workers", "batch_size", "dataset"} else set()
            changes, _ = identity.compare(folder.record(), record)
            shared = [text for key, text in changes.items() if key not in own]
            if shared:
                print(f"The earlier entry {label} is left out of the report: {'; '.join(shared)}")
                del self.listings[label]

    def write(self, listing: Listing) -> None:
        """With `listing` in the place of any other of its label."""
        self.listings[listing.label] = listing
        entries = [vars(listing) for listing in self.listings.values()]
        self._home.mkdir(parents=True, exist_ok=True)
        content = {"format_version": identity.FORMAT_VERSION, "entries": entries}
        write_whole(self._home / STUDY_FILE, json.dumps(content, indent=2).encode())
