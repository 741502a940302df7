"""Keeping activations and weights off the device, or not keeping them at all."""
