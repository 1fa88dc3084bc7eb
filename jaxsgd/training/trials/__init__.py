"""Trying a user's objects before the run, to refuse what would give a wrong result."""
