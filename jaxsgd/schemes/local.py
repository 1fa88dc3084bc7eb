"""No communication."""

import dataclasses

import numpy as np

from jaxsgd.schemes.base import Scheme


@dataclasses.dataclass(frozen=True)
class local(Scheme):
    """Each worker trains alone and sends nothing: the baseline for speed and for accuracy.

    x_i <- x_i + u_i

    Example:
      >>> try_scheme(local())
      error 0.086, 0 bytes sent
    """

    def links(self, size: int) -> np.ndarray:
        return np.empty((0, 2), int)
