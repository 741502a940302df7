"""Regrouping a global batch, and checking the packs against the micro-batches where the model has foreign code."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core import Counted, Regrouped
from ..packing.batcher import GlobalBatch, Limits
from ..packing.sequences import Batch, target_mask, to_host
from ..utils.distributed import all_agree
from ..utils.fallback import DIFFERS_AT_REAL_SIZE
from ..utils.model import find_head
from ..utils.transfer import upload
from .knowledge import Knowledge
from .real_size import agree

_BUCKETS = 251


def regrouped(known: Knowledge, batches: Sequence[Batch], limits: Limits) -> GlobalBatch:
    """All ranks call this together."""
    hosts, origin, context = to_host(batches), known.watcher.origin, known.context
    global_batch = known.batcher().split(batches, hosts, limits)
    if not (origin.foreign and context.config.audit):
        return global_batch
    wholes, packs = list(map(known.batcher().whole, batches, hosts)), global_batch.packs
    is_due = any(isinstance(pack, Regrouped) for pack in packs)
    is_due = is_due and known.real_size.is_due(origin, [*_sizes(wholes), *_sizes(packs)])
    if all_agree(not is_due, context.device):
        return global_batch
    stock, lean = (partial(_summary, known, each) for each in (wholes, packs))
    if all_agree(agree(known.subject.model, context, origin, stock, lean), context.device):
        return global_batch
    known.fall_back(DIFFERS_AT_REAL_SIZE)
    return known.batcher().split(batches, hosts, limits)


def _sizes(packs: Sequence[Counted]) -> list[int]:
    return np.max([(pack.shape.tokens, pack.shape.longest) for pack in packs], 0).tolist()


def _summary(known: Knowledge, packs: Sequence[Counted]) -> Tensor:
    """The head's inputs at the targets, summed by label, which is the same however the sequences are arranged."""
    counting, sums = known.capabilities.counting, []
    for pack in packs:
        (host,) = to_host([pack.inputs])
        rows, columns = np.nonzero(target_mask(host, counting) & bool(pack.targets))
        labels = host.get("shift_labels", host["labels"])
        columns_before = columns - labels.shape[1] - ("shift_labels" not in host and not counting.first)
        inputs = _head_inputs(known, pack)
        own = upload({"rows": rows, "columns": columns_before, "labels": labels[rows, columns]}, inputs.device)
        picked = inputs[own["rows"], own["columns"]].float()
        sums.append(picked.new_zeros(_BUCKETS, picked.shape[-1]).index_add_(0, own["labels"] % _BUCKETS, picked))
    return torch.stack(sums).sum(0)


def _head_inputs(known: Knowledge, pack: Counted) -> Tensor:
    """One row for each place of the pack's labels, after those of any virtual tokens."""
    policy, head, seen = known.savings.policy, find_head(known.subject.model), []
    assert head is not None
    inputs = {key: value for key, value in pack.inputs.items() if key not in ("labels", "shift_labels")}
    with policy.apply(pack, policy.for_inference()), head.register_forward_pre_hook(lambda _, args: seen.extend(args)):
        known.subject.call(**upload(inputs, known.context.device))
    if isinstance(pack, Regrouped) and pack.sharing is not None:
        return seen[0][:, pack.sharing.scored.to(seen[0].device)]
    return seen[0]
