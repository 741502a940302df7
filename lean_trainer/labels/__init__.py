"""What the model is about to learn: checking it, showing it, and labelling conversations."""

from .callback import LabelCheckCallback, NoSupervisedTokensError

__all__ = ["LabelCheckCallback", "NoSupervisedTokensError"]
