"""How the workers' messages are combined. `base` has the interface."""
