"""Multi-turn workloads, and the engines and servers that they drive."""
