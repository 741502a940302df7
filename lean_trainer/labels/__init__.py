"""What the model is about to learn: checking it, showing it, and labelling conversations."""
