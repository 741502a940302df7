"""The chunked loss, its row steps, and the lazy logits that lead a model to it."""
