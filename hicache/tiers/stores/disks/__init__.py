"""Several disks as one store. store.py says which disk has a key, and the other files serve it."""
