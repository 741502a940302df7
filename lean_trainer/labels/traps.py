"""Mistakes that train the wrong thing without an error. Each finding gives its evidence, its cause and its remedy."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..evidence.loss_probe import LossProbe
from ..evidence.origin import read_origin
from ..loss.targets import IGNORE
from ..packing.sequences import has_token_labels
from ..utils.distributed import sharding_of
from ..utils.model import find_head, is_causal_lm, without_peft
from .nested import flatten

_FEWEST_LABELS, _NEARLY_ALL = 4, 0.9
_ALIKE = 0.05  # the distance between two rows of the head, relative to a typical row's, below which they are the same
_PLACEHOLDERS = [f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")]


def _collator_name(collator: object) -> Any:
    """The user's own, inside the wrappers that remove columns and flatten rows."""
    while hasattr(collator, "data_collator"):
        collator = collator.data_collator
    return collator


class DataTraps:
    """Evidence from the batches as the collator delivers them."""

    def __init__(
        self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, collator: object, uses_models_loss: bool
    ) -> None:
        self.model, self.tokenizer, self.uses_models_loss = model, tokenizer, uses_models_loss
        config = getattr(without_peft(model), "config", None)
        self.bos = getattr(tokenizer, "bos_token_id", None)
        is_trls = type(_collator_name(collator)).__module__.startswith("trl.")  # which leaves them labelled by design
        self.placeholders = set() if is_trls else {getattr(config, name, None) for name in _PLACEHOLDERS} - {None}
        self.counts: Counter[str] = Counter()
        self.endings: Counter[int] = Counter()

    def add(self, batch: Any) -> None:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            return
        ids, mask, counts = ids.cpu(), batch.get("attention_mask"), self.counts
        has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
        real = mask.cpu() != 0 if has_mask else torch.ones_like(ids, dtype=torch.bool)
        counts["sequences"] += len(ids)
        if self.bos is not None and (has_mask or self.bos != getattr(self.tokenizer, "pad_token_id", None)):
            counts["two BOS"] += sum(
                row[kept][:2].tolist() == [self.bos] * 2 for row, kept in zip(ids, real, strict=True)
            )
        if not has_token_labels(batch) or batch["labels"].shape != ids.shape:
            return
        labels = batch["labels"].cpu()
        if "shift_labels" not in batch:
            telling = (labels[:, :-1] != IGNORE) & real[:, 1:] & (ids[:, :-1] != ids[:, 1:])
            counts.update({"labels": int(telling.sum()), "shifted": int((labels[:, :-1] == ids[:, 1:])[telling].sum())})
        if any(isinstance(value, Tensor) and value.is_floating_point() for value in batch.values()):
            counts["placeholders"] += sum(int((labels == token).sum()) for token in self.placeholders)
        for row in labels:
            self.endings.update(set(row[row != IGNORE][-2:].tolist()))  # a line break may follow the stop token

    def findings(self) -> Iterator[tuple[str, str]]:
        counts = self.counts
        if not is_causal_lm(self.model):
            return
        if counts["shifted"] >= max(_FEWEST_LABELS, _NEARLY_ALL * counts["labels"]) and self._shifts_itself():
            yield (
                "shifted",
                (
                    f"{counts['shifted']:,} of {counts['labels']:,} labels checked are the next position's token. The "
                    "model shifts labels itself, so they are shifted twice and it would learn the token after next. "
                    "Give labels that line up with input_ids, or pass the shifted ones as `shift_labels`."
                ),
            )
        if counts["two BOS"]:
            yield (
                "two BOS",
                (
                    f"{counts['two BOS']:,} of {counts['sequences']:,} sequences checked begin with two BOS tokens. "
                    "The text probably has one from a chat template, and the tokenizer added another. Tokenize with "
                    "add_special_tokens=False, or use tokenize_dataset."
                ),
            )
        if counts["placeholders"]:
            yield (
                "placeholders",
                (
                    f"{counts['placeholders']:,} image, video or audio placeholder tokens have labels, so the model "
                    "would learn to predict them. The collator probably copies input_ids; set those labels to -100."
                ),
            )
        if (token := self._unlearnable_stop_token()) is not None:
            name = (
                f" ({self.tokenizer.convert_ids_to_tokens(token)!r})"
                if hasattr(self.tokenizer, "convert_ids_to_tokens")
                else ""
            )
            yield (
                "frozen stop token",
                (
                    f"The sequences end in token {token}{name}, whose row in the head is frozen and like the rows of "
                    "other untrained tokens, so the model could never learn to stop. It was probably added after "
                    "pretraining. Train it with "
                    f"trainable_token_indices={{'embed_tokens': [{token}], 'lm_head': [{token}]}}, or with "
                    "modules_to_save=['embed_tokens', 'lm_head']."
                ),
            )

    def _shifts_itself(self) -> bool:
        if not self.uses_models_loss or sharding_of(self.model):
            return self.uses_models_loss
        probe = LossProbe(self.model, self.model, next(self.model.parameters()).device, read_origin(self.model))
        return (found := probe.run()) is not None and (found.has_prefix or not found.counting.first)

    @torch.no_grad()
    def _unlearnable_stop_token(self) -> int | None:
        head = find_head(self.model)
        if head is None or any(parameter.requires_grad for parameter in head.parameters()) or sharding_of(self.model):
            return None
        weight = getattr(head, "weight", None)
        if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
            return None
        sample = weight[:: max(1, len(weight) // 2048)].float()
        mean = sum(block.float().sum(0) for block in weight.split(1024)) / len(weight)
        typical = (sample - mean).norm(dim=1).median()
        for token, count in self.endings.most_common(3):
            if 2 * count >= self.counts["sequences"] and 0 <= token < len(weight):
                row = weight[token].float()
                distances = torch.cat([(block.float() - row).norm(dim=1) for block in weight.split(1024)])
                distances[token] = (mean - row).norm()
                if distances.min() < _ALIKE * typical:
                    return token
        return None


class CollatorSpy:
    """Calls a collator, and warns once if it replaces labels that masked a prompt. It may run in a loader's worker."""

    def __init__(self, collator: Callable[[Any], Any], batches: int = 64) -> None:
        self.collator, self.remaining = collator, batches

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        if not self.remaining or not all(isinstance(row, Mapping) and row.get("labels") is not None for row in rows):
            return self.collator(rows)
        self.remaining -= 1
        given = [torch.as_tensor(row["labels"]).flatten() for row in flatten(rows)]
        batch, learnt = self.collator(rows), sum(int((labels != IGNORE).sum()) for labels in given)
        masks_prompts = any(
            len(labels) > 2 and (labels[:2] == IGNORE).all() and (labels != IGNORE).any() for labels in given
        )
        if (
            masks_prompts
            and has_token_labels(batch)
            and (now := int((batch["labels"] != IGNORE).sum())) > learnt + len(given)
        ):
            collator, self.remaining = _collator_name(self.collator), 0
            name = getattr(collator, "__name__", type(collator).__name__)
            warnings.warn(
                f"The rows mask their prompts, but the collator, {name}, overwrites the labels: {learnt:,} labels "
                f"became {now:,} in one batch, so the model would train on the prompts. Use DataCollatorForSeq2Seq, "
                "which keeps and pads them.",
                stacklevel=1,
            )
        return batch


def nothing_trains(model: nn.Module, optimizer: Any) -> str | None:
    weights = [*model.parameters(), *(p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])]
    if any(parameter.requires_grad for parameter in weights):
        return None
    if getattr(model, "peft_config", None):
        return (
            "No parameter requires a gradient, so nothing would be trained. PEFT loads a saved adapter frozen; "
            "load it with is_trainable=True."
        )
    return "No parameter requires a gradient, so nothing would be trained. Add adapters, or unfreeze some weights."


def unmatched_targets(model: nn.Module) -> str | None:
    """PEFT objects only if none of an adapter's targets matches a layer."""
    names = [f".{name}" for name in dict(model.named_modules()) | dict(model.named_parameters())]
    names = [name.replace(".base_layer", "") for name in names]
    adapters = getattr(model, "peft_config", None) or {}
    for config in adapters.values():
        lists = (getattr(config, option, None) for option in ("target_modules", "target_parameters"))
        targets = sorted(target for each in lists if each and not isinstance(each, str) for target in each)
        if missing := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
            linear = {name.rpartition(".")[2] for name, each in model.named_modules() if hasattr(each, "in_features")}
            linear -= {"base_layer", *adapters}
            return (
                f"The adapter's targets {missing} match no layer, so nothing is trained there. The model's linear "
                f"layers are named {sorted(linear)}. Correct the names, or use target_modules='all-linear'."
            )
    return None


def unsaved_weights(model: nn.Module) -> str | None:
    """Weights of the base model that train beside an adapter, and that the adapter's checkpoint leaves out."""
    adapters = list(getattr(model, "peft_config", None) or ())
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    suspects = [name for name in trained if adapters and not set(name.split(".")) & set(adapters)]
    if not suspects or not hasattr(model, "get_base_model") or sharding_of(model):
        return None
    from peft import get_peft_model_state_dict

    saved = {
        each.data_ptr() for name in adapters for each in get_peft_model_state_dict(model, adapter_name=name).values()
    }
    if not (lost := [name for name in suspects if trained[name].data_ptr() not in saved]):
        return None
    return (
        f"{len(lost):,} weights outside the adapter train, such as {lost[0]}, but checkpoints hold only the adapter "
        "and would leave them out. Name their modules in the adapter's modules_to_save, in place of unfreezing them by "
        "hand."
    )
