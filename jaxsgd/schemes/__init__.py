"""What workers exchange, and when. One file for each scheme; `base` has the interface."""
