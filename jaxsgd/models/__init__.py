"""Plain Flax Linen models, one file for each family. They know nothing of schemes or tuning."""
