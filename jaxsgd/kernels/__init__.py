"""Faster forms of layers on a CPU, which `rewrite` swaps into any model."""
