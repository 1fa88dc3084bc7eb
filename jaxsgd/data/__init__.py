"""Data sets, how they are dealt to workers, and how batches are drawn. Knows nothing of schemes."""
