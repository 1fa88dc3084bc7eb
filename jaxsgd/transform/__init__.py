"""An optax optimizer and a scheme, as one optax transformation."""
