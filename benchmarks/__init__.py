"""Benchmarks, run from the repository's root: `python -m benchmarks.loss`, `.training`, `.long_rows` or `.gpu`."""
