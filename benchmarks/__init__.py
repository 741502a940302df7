"""Benchmarks, run from the repository's root: `python -m benchmarks.loss`, and so on. See docs/benchmarks.md."""
