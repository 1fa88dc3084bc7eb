"""Who hears whom, and with what weight. `base` has the interface."""
