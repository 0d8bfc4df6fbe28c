"""Shows results, as tables and as plots."""
