"""Faster forms of layers, which are swapped into any model as it is traced."""
