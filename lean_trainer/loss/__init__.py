"""The chunked loss, and the lazy logits that lead a model or an objective to it."""
