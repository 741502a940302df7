"""Checking that the dataset's longest sequence fits at the start, rather than an hour into the run."""

from collections.abc import Sequence

from transformers import Trainer

from ..core import MicroBatch, Pack, PackLimits, Record, Shape
from ..labels.peek import longest_sequence
from ..packing.sequences import batch_shape, to_host
from .run import Run


def require_room_for_dataset(run: Run, trainer: Trainer) -> None:
    """All ranks call this together."""
    if run.known.steps or run.context.unsupported:
        return
    longest = longest_sequence(trainer.callback_handler.train_dataloader)
    packs: Sequence[Pack] = [] if longest is None else [MicroBatch(inputs=longest, shape=batch_shape(longest))]
    if packs and run.known.counts_targets([longest]):
        packs = run.known.batcher().cut([longest], to_host([longest]), lambda n: PackLimits(n, n), Record())
    if run.context.config.memory_budget is None:
        run.planner.require_room_on_the_device([Shape.of(1, pack.shape.longest) for pack in packs])
    else:
        run.planner.require_room([pack.shape for pack in packs])
