"""The trainer. `loop.train` is the way in."""
