"""The version of jaxsgd."""

__version__ = "0.1.0"
