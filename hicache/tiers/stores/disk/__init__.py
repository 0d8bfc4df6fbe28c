"""The disk store: pages in files, under one index that all processes share."""
