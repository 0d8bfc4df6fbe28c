"""Loading a model, its identity, and all contact with transformers."""
