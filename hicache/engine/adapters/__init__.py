"""LoRA adapters: many in one batch, with their weights paged through the cache beside the KV.

folder.py finds an adapter by its name, and files.py reads it for the layers that targets.py lists. cells.py
lays it out in pages, pager.py leases those, and products.py computes on them where they lie.
"""
