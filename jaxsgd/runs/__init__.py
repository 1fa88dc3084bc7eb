"""A run's folder: its identity, rows, pictures and checkpoints, in every format version."""
