"""A decode engine for transformers models, built on the public API alone."""

from hicache.engine.request import Logprob, Output, Request

__all__ = ["Logprob", "Output", "Request"]
