"""hicache-bench: workloads, the things that they drive, and reports."""
