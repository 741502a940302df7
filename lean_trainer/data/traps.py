"""Mistakes that train the wrong thing without an error. Each finding gives its evidence, its cause and its remedy."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..adapters.prepare import describe_unsaved, unsaved_weights
from ..core import IGNORE
from ..modules.parts import find_head, is_causal_lm, placeholder_tokens, streamer_of
from ..modules.sharding import sharding_of
from ..planning.sequences import has_token_labels
from ..probes.loss import LossProbe
from ..probes.origin import read_origin
from .collators import library_of, pad_that_stops

_FEWEST_LABELS, _NEARLY_ALL, _MANY = 4, 0.9, 0.1
_SHORTEST_TEXT = 4  # labels in a sequence; with fewer, the task may be to choose a class, which needs no stop
_ALIKE = 0.05  # the distance between two rows of the head, relative to a typical row's, below which they are the same


class Finding(NamedTuple):
    topic: str
    message: str
    is_fault: bool = True  # or else it may well be meant


class DataTraps:
    """Evidence from the batches as the collator delivers them."""

    def __init__(
        self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, collator: object, uses_models_loss: bool
    ) -> None:
        self.model, self.tokenizer, self.uses_models_loss = model, tokenizer, uses_models_loss
        self.bos, self.stop = getattr(tokenizer, "bos_token_id", None), pad_that_stops(model, tokenizer)
        is_trls = library_of(collator) == "trl"  # which leaves them labelled by design
        self.placeholders = set() if is_trls else placeholder_tokens(model)
        self.counts: Counter[str] = Counter()
        self.endings: Counter[int] = Counter()
        self.is_untrained: dict[int, bool] = {}

    def add(self, batch: Any) -> None:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            return
        ids, mask, counts = ids.cpu(), batch.get("attention_mask"), self.counts
        has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
        real = mask.cpu() != 0 if has_mask else torch.ones_like(ids, dtype=torch.bool)
        counts["sequences"] += len(ids)
        if self.bos is not None and (has_mask or self.bos != getattr(self.tokenizer, "pad_token_id", None)):
            starts = [row[kept][:3].tolist() for row, kept in zip(ids, real, strict=True)]
            counts["two BOS"] += sum(start[:2] == [self.bos] * 2 != start[1:] for start in starts)  # more are padding
        if not has_token_labels(batch) or batch["labels"].shape != ids.shape:
            return
        labels = batch["labels"].cpu()
        used = labels != IGNORE
        if "shift_labels" not in batch:
            telling = used[:, :-1] & real[:, 1:] & (ids[:, :-1] != ids[:, 1:])
            counts["telling"] += int(telling.sum())
            counts["shifted"] += int((labels[:, :-1] == ids[:, 1:])[telling].sum())
        if any(isinstance(value, Tensor) and value.is_floating_point() for value in batch.values()):
            counts["placeholders"] += sum(int((labels == token).sum()) for token in self.placeholders)
        if self.stop is not None and has_mask:  # without a mask, a masked end cannot be told from padding
            counts.update({"labels": int(used.sum()), "stops learnt": int((labels == self.stop).sum())})
            counts["stops masked"] += int(((ids == self.stop) & real & ~used)[:, 1:][used[:, :-1]].sum())
        for row in labels:
            self.endings.update(set(row[row != IGNORE][-2:].tolist()))  # a line break may follow the stop token

    def findings(self) -> Iterator[Finding]:
        counts, sequences = self.counts, self.counts["sequences"]
        if not is_causal_lm(self.model):
            return
        if counts["shifted"] >= max(_FEWEST_LABELS, _NEARLY_ALL * counts["telling"]) and self._shifts_itself:
            yield Finding(
                "shifted",
                f"{counts['shifted']:,} of {counts['telling']:,} labels checked are the next position's token. The "
                "model shifts labels itself, so they are shifted twice and it would learn the token after next. "
                "Give labels that line up with input_ids, or pass the shifted ones as `shift_labels`.",
            )
        if counts["two BOS"]:
            yield Finding(
                "two BOS",
                f"{counts['two BOS']:,} of {sequences:,} sequences checked begin with two BOS tokens. The text "
                "probably has one from a chat template, and the tokenizer added another. Tokenize with "
                "add_special_tokens=False, or use tokenize_dataset.",
                is_fault=counts["two BOS"] >= _MANY * sequences,
            )
        if counts["placeholders"]:
            yield Finding(
                "placeholders",
                f"{counts['placeholders']:,} image, video or audio placeholder tokens have labels, so the model would "
                "learn to predict them. The collator probably copies input_ids; set those labels to -100.",
            )
        if counts["stops masked"] and not counts["stops learnt"]:
            yield Finding(
                "stop",
                "The pad token is the EOS token, and the EOS that ends each answer is masked, so the model would never "
                "learn to stop. Give the tokenizer a pad token of its own, or mask the padding by its position.",
                is_fault=counts["labels"] >= _SHORTEST_TEXT * sequences and 2 * counts["stops masked"] >= sequences,
            )
        usual = [token for token, count in self.endings.most_common(3) if 2 * count >= sequences]
        for token in filter(self._is_unlearnable, usual):
            names = self.tokenizer.convert_ids_to_tokens([token]) if hasattr(self.tokenizer, "decode") else []
            yield Finding(
                "frozen stop token",
                f"The sequences end in token {token}{''.join(f' ({name!r})' for name in names)}, whose row in the head "
                "is frozen and like the rows of other untrained tokens, so the model could never learn to stop. Train "
                f"it with trainable_token_indices={{'embed_tokens': [{token}], 'lm_head': [{token}]}}, or with "
                "modules_to_save=['embed_tokens', 'lm_head'].",
            )

    @cached_property
    def _shifts_itself(self) -> bool:
        if not self.uses_models_loss or sharding_of(self.model):
            return self.uses_models_loss
        probe = LossProbe(self.model, self.model, next(self.model.parameters()).device, read_origin(self.model))
        return (found := probe.run()) is not None and (found.has_prefix or not found.counting.first)

    def _is_unlearnable(self, token: int) -> bool:
        if token not in self.is_untrained:
            self.is_untrained[token] = _has_a_frozen_untrained_row(self.model, token)
        return self.is_untrained[token]


@torch.no_grad()
def _has_a_frozen_untrained_row(model: nn.Module, token: int) -> bool:
    """Such a row of the head lies next to another row, or to the mean of all."""
    head, streamer = find_head(model), streamer_of(model)
    if head is None or any(parameter.requires_grad for parameter in head.parameters()) or sharding_of(model):
        return False
    weight = getattr(head, "weight", None)
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
        return False
    if not 0 <= token < len(weight):
        return False
    row, sums, sample, distances = weight[token].float(), [], [], []
    for block in map(Tensor.float, weight.split(1024)):
        sums.append(block.sum(0))
        sample.append(block[:: max(1, len(weight) // 2048)].clone())
        distances.append(torch.cdist(block, row[None], compute_mode="donot_use_mm_for_euclid_dist")[:, 0])
        if streamer is not None:
            streamer.drop_pages()
    mean, gaps = torch.stack(sums).sum(0) / len(weight), torch.cat(distances)
    gaps[token] = (mean - row).norm()
    return bool(gaps.min() < _ALIKE * (torch.cat(sample) - mean).norm(dim=1).median())


def model_findings(model: nn.Module, optimizer: object) -> Iterator[Finding]:
    if problem := _nothing_trains(model, optimizer):
        yield Finding("frozen", problem)
    if "save_pretrained" not in vars(model) and (names := list(unsaved_weights(model))):  # a lean trainer saves them
        yield Finding("unsaved", describe_unsaved(names))
    yield from _unmatched_targets(model)


def _nothing_trains(model: nn.Module, optimizer: Any) -> str | None:
    weights = [*model.parameters(), *(p for group in getattr(optimizer, "param_groups", ()) for p in group["params"])]
    if any(parameter.requires_grad for parameter in weights):
        return None
    if getattr(model, "peft_config", None):
        return (
            "No parameter requires a gradient, so nothing would be trained. PEFT loads a saved adapter frozen; "
            "load it with is_trainable=True."
        )
    return "No parameter requires a gradient, so nothing would be trained. Add adapters, or unfreeze some weights."


def _unmatched_targets(model: nn.Module) -> Iterator[Finding]:
    """PEFT objects only if none of an adapter's targets matches a layer. A list may well serve several families."""
    names = list(map(_without_wrappers, dict(model.named_modules()) | dict(model.named_parameters())))
    adapters = getattr(model, "peft_config", None) or {}
    for config in adapters.values():
        lists = (getattr(config, option, None) for option in ("target_modules", "target_parameters"))
        targets = sorted(target for each in lists if each and not isinstance(each, str) for target in each)
        missing = [target for target in targets if not any(name.endswith(f".{target}") for name in names)]
        if not missing:
            continue
        linear = {name.rpartition(".")[2] for name, each in model.named_modules() if hasattr(each, "in_features")}
        linear -= {"base_layer", *adapters}
        yield Finding(
            "unmatched",
            f"The adapter's targets {missing} match no layer, so nothing is trained there. The model's linear layers "
            f"are named {sorted(linear)}. Correct the names, or use target_modules='all-linear'.",
            is_fault=any(_is_meant_by(target, name) for target in missing for name in linear - set(targets)),
        )


def _without_wrappers(name: str) -> str:
    """The name that PEFT matched, before it, FSDP's checkpointing or `torch.compile` wrapped some modules."""
    return "".join(f".{part}" for part in name.split(".") if part != "base_layer" and not part.startswith("_"))


def _is_meant_by(target: str, name: str) -> bool:
    """Whether they differ by a few letters that are added, left out or swapped, as `q_proj` and `qkv_proj` do."""
    one, other = Counter(target), Counter(name)
    return (one <= other or other <= one) and difflib.SequenceMatcher(None, target, name).ratio() >= 0.8


def idle_adapters(model: nn.Module) -> str | None:
    """After a backward pass. DeepSpeed keeps all the gradients to itself, which shows nothing."""
    adapters = set(getattr(model, "peft_config", None) or ())
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad and adapters}
    idle = [name.split(".") for name, parameter in trained.items() if parameter.grad is None]
    places = [parts[: at - 1] for parts in idle for at, part in enumerate(parts) if part in adapters]
    if not places or len(idle) == len(trained):
        return None
    kinds = ", ".join(f"`{kind}`" for kind in dict.fromkeys(parts[-1] for parts in places))
    return (
        f"Adapters on {kinds} got no gradient in the first step, such as that on {'.'.join(places[0])}. Either this "
        "data does not reach those layers, or the model reads their weights without calling them, so that their "
        "adapters never train. Name them in exclude_modules to save their memory."
    )
