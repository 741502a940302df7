"""Exchanging the ranks' sequences, so that each takes its hand of the global batch. `planning/ranks.py` deals them.

Under a mean over tokens, it makes no difference to the gradient which rank computes a sequence.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core import RunContext
from ..planning.ranks import deal
from ..planning.sequences import TokenSequence
from ..saving import Counts, Decision, Idle, first_reason, switched_off
from ..utils.distributed import gather, gather_arrays, own_rank
from .batcher import Batcher, TakenApart

NAME = "balance_ranks"
_NO_START = -1


def _why_not(context: RunContext) -> str | None:
    return first_reason(
        (not context.config.balance_ranks, switched_off(NAME)),
        (not context.average_across_ranks, "average_tokens_across_devices=False weighs each rank's own sequences"),
        (context.users_objective, context.users_objective),
    )


def balanced(parts: TakenApart, batcher: Batcher, has_foreign_code: bool) -> TakenApart:
    """All ranks call this together."""
    context, found, counts = batcher.context, batcher.capabilities, parts.record.counts
    if _why_not(context):
        return parts
    why = first_reason(
        (found.router_loss, "each micro-batch keeps its router loss"),
        (has_foreign_code, "foreign code is compared with the stock way on each rank's own batches"),
        (parts.wholes or parts.error, "some micro-batch stays whole"),
    )
    stays, shares_nothing = gather([bool(why), bool(batcher.no_sharing or found.no_packing)], context.device)
    if any(stays):
        counts.why_not_dealt.add(why or "some micro-batch stays whole")
        return parts
    arrays = gather_arrays(_joined(parts.sequences), context.device)[:: context.ranks_per_batch]
    sequences = [each for array in arrays for each in _parted(array)]
    keys = None if any(shares_nothing) else [each.key(found.first_position) for each in sequences]
    hand = deal(list(map(len, sequences)), keys, context.batch_groups)[own_rank() // context.ranks_per_batch]
    counts.dealt_sequences += len(sequences)
    return replace(parts, sequences=[sequences[index] for index in hand])


def _joined(sequences: Sequence[TokenSequence]) -> np.ndarray:
    """Their number, a row of three numbers for each, and then the ids and the labels of each in turn."""
    rows = [(len(each), _NO_START if each.start is None else each.start, each.targets) for each in sequences]
    tokens = [part for each in sequences for part in (each.ids, each.labels)]
    return np.concatenate([[len(sequences)], np.ravel(rows), *tokens]).astype(np.int32)


def _parted(array: np.ndarray) -> list[TokenSequence]:
    rows = array[1 : 1 + 3 * array[0]].reshape(-1, 3)
    parts = np.split(array[1 + rows.size :].astype(np.int64), np.cumsum(rows[:, 0].repeat(2)))
    return [
        TokenSequence(parts[2 * at], parts[2 * at + 1], None if start == _NO_START else start, targets)
        for at, (_, start, targets) in enumerate(rows.tolist())
    ]


def status(context: RunContext, counts: Counts) -> dict[str, Decision]:
    if context.idle_cards:
        cards = context.idle_cards + 1
        why = (
            f"this process trains on one of {cards} GPUs; to use all, launch it with torchrun --nproc_per_node {cards}"
        )
        return {NAME: Decision(False, why)}
    if context.batch_groups == 1:
        return {NAME: Decision(False, Idle("there is one data-parallel rank"))}
    if counts.dealt_sequences:
        return {
            NAME: Decision(True, f"{counts.dealt_sequences:,} sequences dealt anew to {context.batch_groups} ranks")
        }
    why_not = _why_not(context) or " or ".join(sorted(counts.why_not_dealt))
    return {NAME: Decision(False, why_not or Idle("no global batch has been regrouped"))}
