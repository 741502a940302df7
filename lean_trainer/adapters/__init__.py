"""Preparing a model and its adapters for training."""
