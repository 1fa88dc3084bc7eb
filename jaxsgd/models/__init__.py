"""The built-in Linen models, one file for each family, and the adapters for a user's own."""
