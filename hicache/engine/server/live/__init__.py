"""The live page at /cache/live: a static shell, and the figures that it asks for."""

from hicache.engine.server.live.routes import add_live_page

__all__ = ["add_live_page"]
