"""Counting the tokens behind one optimizer step, and cutting them into pieces without padding."""
