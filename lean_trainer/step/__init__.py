"""One optimizer step, evaluation, and what a run holds for them."""
