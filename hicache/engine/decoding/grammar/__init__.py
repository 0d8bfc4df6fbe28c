"""Holds a reply to a schema, a pattern or a list of tools."""
