"""The settings of a run: their keys, the text that they are written in, and config files."""
