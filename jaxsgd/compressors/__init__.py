"""What a message holds. `base` has the interface, and `feedback` the error feedback."""
