"""Running packs through a model with the savings in effect."""
