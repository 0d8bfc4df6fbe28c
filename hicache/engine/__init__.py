"""A decode engine for transformers models, built on the public API alone."""

from hicache.engine.decoding.grammar.grammars import Grammars
from hicache.engine.decoding.grammar.matcher import Grammar
from hicache.engine.engine import Engine
from hicache.engine.model.loading import Model, load_model
from hicache.engine.request import Logprob, Output, Request

__all__ = ["Engine", "Grammar", "Grammars", "Logprob", "Model", "Output", "Request", "load_model"]
