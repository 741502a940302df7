"""`load_model`, with the reading of checkpoints and the cache of converted weights."""
