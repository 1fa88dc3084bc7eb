"""Comparing runs: training the entries of a study, and reporting on them."""
