"""`hicache-store`, which looks after stores beside live servers. Nothing here imports torch."""
