"""Forwards as CUDA graphs: whole ones for decode, and breakable ones for every other step.

capture.py records, and host_work.py finds what cannot be recorded. Nothing here imports transformers.
"""
