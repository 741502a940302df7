"""From sequences, costs and a budget to packs. Nothing here runs a model or moves a weight."""
