"""Loading a model, and writing one so that it loads as it was trained: checkpoints, adapters and merged exports."""
