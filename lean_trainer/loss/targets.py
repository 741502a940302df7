"""Finding the supervised positions among the labels, and refusing labels that no row of the head matches."""

import torch
from torch import Tensor

from ..utils import compat

IGNORE = -100


def check_labels(labels: Tensor, vocab: int, ignore_index: int = IGNORE) -> None:
    """Raise here what would otherwise be a device-side assert. Reads the labels on the host."""
    bad = (labels != ignore_index) & ((labels < 0) | (labels >= vocab))
    if bad.any():
        place = bad.nonzero()[0].tolist()
        where = f"row {place[0]}" + (f", position {', '.join(map(str, place[1:]))}" if place[1:] else "")
        raise ValueError(
            f"Label {labels[tuple(place)].item()} at {where} is outside the vocabulary of {vocab}. Mask a label with "
            f"{ignore_index}; after adding tokens, call model.resize_token_embeddings(len(tokenizer))."
        )


def supervised(labels: Tensor, vocab: int, ignore_index: int, num_targets: int | None) -> tuple[Tensor, Tensor | None]:
    """The flat positions to score, and which of them really have a label (None: all).

    Without `num_targets` this waits for the device once. With it nothing waits: the caller has counted and checked
    the labels on the host, and exactly that many positions come back.
    """
    if num_targets is None:
        host = labels.cpu()
        check_labels(host, vocab, ignore_index)
        return (host.flatten() != ignore_index).nonzero()[:, 0].to(labels.device), None
    ignored = labels.flatten() == ignore_index
    problem = "The model's loss has more targets than the batch has labels."
    compat.assert_without_waiting((~ignored).sum() <= num_targets, problem)
    positions = ignored.to(torch.uint8).argsort(stable=True)[:num_targets]
    return positions, ~ignored[positions]
