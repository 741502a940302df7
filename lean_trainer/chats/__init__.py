"""Conversations and chat templates: what a model is given at each turn, and what it is to say."""
