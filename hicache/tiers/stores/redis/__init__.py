"""The Redis store, and its connections."""
