"""Every difference between the supported library versions. Each shim says which version retires it."""

from typing import Any


def checkpointing_flag(args: Any) -> str:
    """The name of the switch in `TrainingArguments`. Retired with transformers 5.17, which has only the old one."""
    return "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
