"""All in a model that looks along the sequence, on a prefix tree: attention, masks, mixers and caches."""
