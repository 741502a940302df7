"""The few short sequences on which the audit runs, taken from the user's own batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from ..core import Capabilities
from ..packing.sequences import TokenSequence, to_host
from ..utils.model import input_vocab
from ..utils.probing import trial_ids

# The most tokens of each sequence. Foreign code gets more, since what it does may depend on the tokens or the length.
_LENGTHS = (13, 10, 7)
_FOREIGN_LENGTHS = (64, 48, 40, 32, 32, 24)
SHARED = 4  # tokens that the second sequence has in common with the first


def _real_sequences(model: nn.Module, batches: Sequence[Any]) -> Iterator[np.ndarray]:
    usable = [each for each in batches if isinstance(each, Mapping) and getattr(each.get("input_ids"), "ndim", 0) == 2]
    vocab, pad = input_vocab(model) or 0, getattr(getattr(model, "config", None), "pad_token_id", None)
    for host in to_host(usable[: len(_FOREIGN_LENGTHS)]) if usable else ():
        ids, mask = host["input_ids"], host.get("attention_mask", np.ones(()))
        real = (ids >= 0) & (ids < vocab) & (ids != pad) & (mask != 0 if mask.shape == ids.shape else True)
        yield from (row[kept] for row, kept in zip(ids, real, strict=True) if kept.any())


def audit_sequences(model: nn.Module, found: Capabilities, batches: Sequence[Any]) -> list[TokenSequence]:
    """The ends of real sequences, where the labels are. The second begins as the first does, so that they can share."""
    made_up = np.split(trial_ids(model, sum(_LENGTHS)).numpy(), np.cumsum(_LENGTHS[:-1]))
    has_room = min(found.longest_pack or np.inf, found.widest or np.inf) >= sum(_FOREIGN_LENGTHS)
    lengths = _FOREIGN_LENGTHS if found.origin.foreign and has_room else _LENGTHS
    rows = list(itertools.islice(_real_sequences(model, batches), len(lengths)))
    rows += made_up[len(rows) :]
    # A very short sequence is lengthened, each to another length, so that there is padding to remove.
    rows = [np.append(made_up[0][: max(0, SHARED + 2 + at - len(row))], row) for at, row in enumerate(rows)]
    ends = [row[-length:].copy() for row, length in zip(rows, lengths, strict=False)]
    ends[1][:SHARED] = ends[0][:SHARED]
    if len(set(map(len, ends))) == 1:
        ends[-1] = ends[-1][1:]
    return [TokenSequence(ids, ids, targets=len(ids) - (not found.counting.first)) for ids in ends]
