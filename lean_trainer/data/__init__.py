"""The training data: reading it, labelling it, and checking the labels."""
