"""Several GPUs in one process: training on one of them, with the batch that Trainer would spread over all.

`nn.DataParallel` copies the model at every call, and its replicas would share a swapped forward. As Trainer does for a
model that is split over the cards, this changes the arguments' own count of them.
"""

from collections.abc import Iterable

from transformers import Trainer, TrainingArguments

from .. import compat


def hide_cards(candidates: Iterable[object]) -> int:
    """Leave the arguments among these one card. Gives the number that they had."""
    args = next((each for each in candidates if isinstance(each, TrainingArguments)), None)
    if args is None or (cards := args.n_gpu) <= 1:
        return 1
    setattr(args, compat.CARD_COUNT, 1)
    return cards


def take_all_batches(trainer: Trainer, cards: int, generates: bool) -> int:
    """Once the trainer is constructed. Gives the number of cards that stay idle.

    A trainer that generates has sized its generation batch by the processes alone, so its batch stays.
    """
    cards = max(cards, hide_cards([trainer.args]))
    if cards == 1 or trainer.is_model_parallel:
        return 0
    if not generates:
        trainer.args.per_device_train_batch_size *= cards
        trainer.args.per_device_eval_batch_size *= cards
        setattr(trainer, compat.BATCH_SIZE, trainer.args.train_batch_size)
    return cards - 1
