"""Frozen weights that wait off the device, and are fetched one layer ahead."""
