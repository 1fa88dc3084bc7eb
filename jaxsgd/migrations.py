"""Reading what earlier format versions stored.

From 1 to 2:
- A user's code counts by its trace, not its bytecode. `identity.compare` knows both.
- The record gives the outputs of one of our models, and says whether the last round is closed.
- Text is tidied. Beside a run that read it as it was saved, it is still read so.
- A worker has its client's size, and what was accumulated in 16 bits is accumulated in 32.
"""

from typing import Any

import numpy as np

from jaxsgd.identity import Record


def migrated_record(record: Record) -> Record:
    """With the fields of the newest format. Its `format_version` stays, to say what is unknown."""
    if record["format_version"] > 1:
        return {"outputs": None, "closes_last_round": True, **record}
    is_pinned = "classes=" in str(record["settings"]["model"])
    outputs = None if is_pinned else len(record["data"]["classes"]) or 1
    return {**record, "outputs": outputs, "closes_last_round": False}


def migrated_part(
    arrays: dict[str, np.ndarray], version: int, expected: dict[str, Any]
) -> dict[str, np.ndarray]:
    """A checkpoint's arrays, each with a leading worker axis, in the types of `expected`."""
    if version > 1:
        return arrays

    def widened(name: str, array: np.ndarray) -> np.ndarray:
        wanted = expected.get(name, array).dtype
        is_wider = wanted.kind == "f" and wanted.itemsize > array.dtype.itemsize
        return array.astype(wanted) if is_wider else array

    # Equal sizes give the plain mean that format 1 took, and the next step brings the real ones.
    sizes = np.ones(len(arrays["state/step"]), np.int32)
    return {name: widened(name, array) for name, array in arrays.items()} | {"client_size": sizes}
