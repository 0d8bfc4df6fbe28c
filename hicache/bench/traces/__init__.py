"""Reads recorded traffic."""
