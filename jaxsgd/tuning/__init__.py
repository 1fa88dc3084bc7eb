"""Faster forms of what XLA does slowly on a CPU. `rewrite` puts them into any model."""
