"""Several processes in one run, on `jax.distributed`."""
