"""The orders that reach a store, as jobs on the executor's lanes. store_jobs.py is the place to start."""
