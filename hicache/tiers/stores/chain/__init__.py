"""Several stores as one, nearest first. chain.py says which is asked, and the other files serve it."""
