"""Checkpointing, offload, tiling, and the budget that chooses among them."""
