"""Tensor code that knows nothing of transformers."""
