"""The benchmark suite. Run it with `python -m benchmarks` from the repository's root."""
