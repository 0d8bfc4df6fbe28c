"""Replays a trace on the real index, to tell its hit rate and the sizes that it needs."""
