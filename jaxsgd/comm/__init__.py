"""Every collective and every byte: how workers are placed, what they send, and what it costs."""
