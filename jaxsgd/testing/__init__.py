"""Checks for a scheme of your own: the ones that every built-in scheme passes.

Example:
  >>> check_scheme(local_sgd(every=2), workers=2)
  >>> try_scheme(local_sgd(every=2))
  error 0.009, 75,600 bytes sent
"""

from jaxsgd.testing.contract import check_scheme
from jaxsgd.testing.problem import try_scheme

__all__ = ["check_scheme", "try_scheme"]
