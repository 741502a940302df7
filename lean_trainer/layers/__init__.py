"""Layers that run as one autograd node and save less for backward."""
