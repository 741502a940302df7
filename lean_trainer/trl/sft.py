"""Everything that the mixin does differently on TRL's trainers. trl is imported only if one of them is in use.

`SFTTrainer.compute_loss` reads the head's weight itself and gathers across ranks four times a call, so it cannot run on
packs. `SFTLoss` is its objective on lazy logits. The other trainers keep their own losses.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoProcessor, PreTrainedTokenizerBase, ProcessorMixin, TrainingArguments

from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..labels.callback import NoSupervisedTokensError
from ..labels.chat import tokenize_chat
from ..loss.chunked import LossInputs, chunked_loss
from ..loss.head_call import CrossEntropy, Terms
from ..loss.lazy import materialize
from ..loss.lazy_logits import LazyLogits
from ..loss.projection import Projection
from ..loss.targets import IGNORE
from ..ops.cross_entropy import RowSpec
from ..plan import Decision, counted
from ..step.objectives import NextTokenLoss
from ..utils import compat
from ..utils.distributed import gather
from ..utils.model import text_config, without_peft
from ..utils.patch import own_forward, swap, swap_forward
from ..utils.precision import autocast, compute_dtype

_STREAM_SAMPLE = 256
_STATE_KEY = "lean_trainer"
_LABELS_CHATS = "_lean_labels_chats"  # set where `tokenize_chat` labels the data; True once it has
# Their tests in `tests/trl/test_post_training.py` show that these read no padded position.
_MASKING = {f"{name}Trainer" for name in ("DPO", "KTO", "GRPO", "RLOO", "Reward", "Distillation")}


def _is_trl(kind: Any, names: set[str]) -> bool:
    return isinstance(kind, type) and kind.__name__ in names and kind.__module__.startswith("trl.trainer.")


def is_sft_trainer(kind: Any) -> bool:
    return _is_trl(kind, {"SFTTrainer"})


def uses_sft(trainer: Any) -> bool:
    return any(map(is_sft_trainer, type(trainer).__mro__))


def masks_padding(trainer: Any, owners: Sequence[Any]) -> bool:
    """Whether the objective is one of TRL's, with none of its methods replaced. `owners` define `compute_loss`."""
    kind = next((owner for owner in owners if _is_trl(owner, _MASKING)), None)
    if kind is None or any(owner is not kind for owner in owners):
        return False
    methods = {name for name, value in vars(kind).items() if callable(value) and not name.startswith("__")}
    above = type(trainer).__mro__[: type(trainer).__mro__.index(kind)]
    users = [trainer, *(each for each in above if not each.__module__.startswith("lean_trainer."))]
    return not any(methods & vars(user).keys() for user in users)


def wants_offload(args: Any) -> bool:
    return bool(getattr(args, "activation_offloading", False))


class TrlHead(Saving):
    """TRL's chunked head scores every position unless it has its Triton kernel. This scores only the targets."""

    name = "fused_loss"

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        self.model, self.context = without_peft(model), context
        self.obstacle = context.unsupported or (None if context.config.fused_loss else switched_off(self.name))

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        if not pack.is_micro_batch or "forward" not in vars(self.model):  # TRL sets one on the instance
            return nullcontext()
        return swap_forward(self.model, _Scoring(self.model, own_forward(self.model), self.context, pack.record))

    def status(self, record: Record) -> dict[str, Decision]:
        calls, scored, given = (record.counts[f"TRL head {name}"] for name in ("calls", "targets", "positions"))
        if not calls:
            return {}
        if not scored:
            return {self.name: Decision(False, "never used: TRL's own chunked head scores only the targets here")}
        head = "the fused loss" if record.counts["fused loss calls"] else "TRL's chunked head"
        return {
            self.name: Decision(True, f"{counted(calls, 'call')} of {head} scored {scored:,} of {given:,} positions")
        }


class _Scoring:
    def __init__(self, model: Any, stock: Callable[..., Any], context: RunContext, record: Record) -> None:
        self.model, self.stock, self.context, self.record = model, stock, context, record
        self.__wrapped__ = stock  # `generate` reads the signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return self.stock(*args, **kwargs)
        self.record.counts["TRL head calls"] += 1
        labels: Any = kwargs.get("labels")
        is_simple = all(kwargs.get(name) is None for name in ("shift_labels", "support_ids", "score_ids"))
        if self.context.device.type in ("cuda", "xpu") or labels is None or not is_simple:
            return self.stock(*args, **kwargs)
        used, hidden = labels[:, 1:] != IGNORE, []
        if not len(targets := labels[:, 1:][used]):
            return self.stock(*args, **kwargs)
        self.record.counts.update({"TRL head targets": len(targets), "TRL head positions": used.numel()})
        scale = self._scale_if_ours_is_better()
        given = targets[None, : None if scale is None else 1]  # TRL still makes the outputs, and any router loss

        def keep_targets(module: nn.Module, args: Any, outputs: Any) -> None:
            hidden.append(outputs.last_hidden_state[:, :-1][used.to(outputs.last_hidden_state.device)])
            outputs.last_hidden_state = hidden[0][None, : given.numel()]

        with self.model.base_model.register_forward_hook(keep_targets):
            outputs = self.stock(*args, **kwargs | {"shift_labels": given})
        values = {name: value for name, value in outputs.items() if value.shape == given.shape}
        if scale is not None:
            ours = self._score(hidden[0], targets, scale)
            values = {name: ours[name].to(value.dtype) for name, value in values.items()}
            outputs["loss"] = outputs.loss + outputs.log_probs.sum() - ours["log_probs"].mean()
        for name, value in values.items():
            outputs[name] = value.new_zeros(used.shape).masked_scatter(used.to(value.device), value)
        return outputs

    def _scale_if_ours_is_better(self) -> float | None:
        """The factor on the logits, for DPO and KTO: only they ask for `mean_logits`, and they only log statistics."""
        settings, head = compat.trl_head_settings(self.stock), self.model.get_output_embeddings()
        wanted = set(settings.get("outputs", ()))
        is_covered = "mean_logits" in wanted and wanted <= {"log_probs", "entropy", "mean_logits", "is_top1"}
        is_plain = settings.get("final_logit_softcapping", 0) is None and not settings.get("cast_lm_head_to_fp32", True)
        is_local = (
            type(head) is nn.Linear
            and type(head.weight) is nn.Parameter
            and head.weight.is_cpu
            and not self.context.sharding
        )
        usable = is_covered and is_plain and is_local and self.context.masks_padding
        return settings["logit_scale"] / settings["temperature"] if usable else None

    def _score(self, hidden: Tensor, targets: Tensor, scale: float) -> dict[str, Any]:
        head, chunk = self.model.get_output_embeddings(), self.context.config.loss_chunk_tokens
        projection = Projection(len(head.weight), compute_dtype(hidden.device, head.weight.dtype))
        inputs = LossInputs(projection, torch.arange(len(targets)), targets, RowSpec(scale, statistics=True), chunk)
        losses, rows = chunked_loss(inputs, hidden, (head.weight, head.bias), per_token=True)
        self.record.counts["fused loss calls"] += 1
        with torch.no_grad(), autocast(hidden.device, None):
            means = hidden.float() @ head.weight.mean(0).float() + (0 if head.bias is None else head.bias.mean())
        ones = torch.ones_like(targets)
        return {
            "log_probs": -losses,
            "entropy": rows.entropy,
            "mean_logits": means * scale,
            "is_top1": rows.argmax == targets,
            "label_mask": ones,
        }


class SFTLoss(NextTokenLoss):
    """Its metrics come from the same pass as the loss, and are gathered once for each global batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.dft_weighting = trainer.args.loss_type == "dft"
        super().__init__(0.0 if self.dft_weighting else trainer.args.label_smoothing_factor)
        self.begin()

    def adjust(self, found: Capabilities, model: nn.Module) -> Capabilities:
        found, why = super().adjust(found, model), "the router loss depends on which sequences share a batch"
        return replace(found, extra_terms=why) if self.trainer.aux_loss_enabled else found

    def begin(self) -> None:
        self.sums: list[Tensor] = []

    def __call__(self, model: Any, inputs: dict[str, Any], pack: Pack) -> tuple[Tensor, Any]:
        routed = self.trainer.aux_loss_enabled
        inputs = inputs | {"use_cache": False} | ({"output_router_logits": True} if routed else {})
        logits, targets, outputs = self.forward(model, inputs)
        terms = Terms(smoothing=self.smoothing, dft_weighting=self.dft_weighting, statistics=True)
        fused = logits.fused_cross_entropy(targets, terms) if isinstance(logits, LazyLogits) else None
        loss, *statistics = fused or self._dense(materialize(logits), targets)
        router = self._router_loss(outputs, inputs).to(loss.device) if routed else loss.new_zeros(())
        if pack.targets:
            parts: Any = (*statistics, router.detach() * pack.targets, loss.new_full((), pack.targets))
            self.sums.append(torch.stack([part.to(self.trainer.args.device, torch.float32) for part in parts]))
        return (loss if self.smoothing else loss + self.trainer.router_aux_loss_coef * router), outputs

    def _dense(self, logits: Tensor, targets: Tensor) -> CrossEntropy:
        used = targets != IGNORE
        logits, targets = logits[used], targets[used]
        losses = F.cross_entropy(logits, targets, label_smoothing=self.smoothing, reduction="none")
        entropy = torch.special.entr(logits.detach().softmax(1)).sum()
        weights = losses.detach().neg().exp() if self.dft_weighting else 1
        return CrossEntropy((losses * weights).mean(), entropy, (logits.argmax(1) == targets).sum())

    def _router_loss(self, outputs: Any, inputs: dict[str, Any]) -> Tensor:
        """TRL uses Mixtral's balancing loss for every model."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        gates = getattr(outputs, "router_logits", None)
        if not gates:
            return torch.zeros(())
        chosen = text_config(self.trainer.model).num_experts_per_tok
        return load_balancing_loss_func(gates, gates[0].shape[-1], chosen, inputs.get("attention_mask"))

    def finish(self, real_tokens: Sequence[int], training: bool) -> None:
        trainer = self.trainer
        mine = sum(self.sums, torch.zeros(4, device=trainer.args.device))
        entropy, hits, router, targets = map(sum, gather(mine, trainer.args.device))
        metrics = compat.trl_metrics(trainer)["train" if training else "eval"]
        total = vars(trainer)[compat.TRL_TOKEN_COUNT] + (sum(real_tokens) if training else 0)
        vars(trainer)[compat.TRL_TOKEN_COUNT], metrics["num_tokens"] = total, [total]
        if training:  # Trainer saves this table, and passes over a name that is none of its callbacks
            trainer.state.stateful_callbacks[_STATE_KEY] = {"args": {}, "attributes": {"num_tokens": total}}
        if targets:
            metrics["entropy"].append(entropy / targets)
            metrics["mean_token_accuracy"].append(hits / targets)
            if trainer.aux_loss_enabled:
                metrics["aux_loss"].append(router / targets)


def resume_token_count(trainer: Any) -> None:
    """Let `num_tokens` go on from a checkpoint: exactly from one of ours, and from its last log otherwise."""
    if uses_sft(trainer) and trainer.state.global_step:
        saved = trainer.state.stateful_callbacks.get(_STATE_KEY, {}).get("attributes", {})
        counts = [entry["num_tokens"] for entry in (*trainer.state.log_history, saved) if "num_tokens" in entry]
        vars(trainer)[compat.TRL_TOKEN_COUNT] = int(max(counts, default=0))


@contextmanager
def while_constructing(trainer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    """Hide from TRL's constructor the settings that this package answers itself."""
    config = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
    with ExitStack() as stack:
        if wants_offload(config) and trainer.lean.offload != "off":
            stack.enter_context(swap(config, "activation_offloading", False))
        if (
            uses_sft(trainer)
            and getattr(config, "assistant_only_loss", False)
            and _refuses_template(config, args, kwargs)
        ):
            stack.enter_context(swap(config, "assistant_only_loss", False))
            vars(trainer)[_LABELS_CHATS] = False
        yield
    if vars(trainer).get(_LABELS_CHATS) is False:
        raise ValueError(
            "assistant_only_loss=True needs a chat template with {% generation %} marks when the dataset has images or "
            "is not prepared by the trainer. Label the conversations with tokenize_chat, and unset assistant_only_loss."
        )


def _refuses_template(config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether TRL has no marked version of the chat template that it is about to use."""
    from trl.chat_template_utils import get_training_chat_template

    if getattr(config, "chat_template_path", None):
        return False
    kinds = PreTrainedTokenizerBase, ProcessorMixin
    processor = next((each for each in (*args, *kwargs.values()) if isinstance(each, kinds)), None)
    if processor is None:
        model = args[0] if args else kwargs["model"]
        processor = AutoProcessor.from_pretrained(model if isinstance(model, str) else model.config.name_or_path)
    try:
        get_training_chat_template(processor, require_prefix_preservation=False)
    except ValueError:
        return bool(processor.chat_template)
    return False


def _label_chat(row: dict[str, Any], processor: Any) -> dict[str, list[int]]:
    """The columns from which TRL builds its labels."""
    from trl import maybe_convert_to_chatml

    row = maybe_convert_to_chatml(dict(row))
    messages = row["prompt"] + row["completion"] if "prompt" in row else row.get("messages")
    if not isinstance(messages, list):
        raise ValueError("assistant_only_loss=True needs conversations, in `messages` or in `prompt` and `completion`.")
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, **(row.get("chat_template_kwargs") or {})}
    encoded = tokenize_chat(messages, processor, **options)
    ids = encoded["input_ids"]
    columns = {"input_ids": ids, "assistant_masks": [int(label != IGNORE) for label in encoded["labels"]]}
    if "prompt" in row:
        text = processor.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False, **options)
        prompt = getattr(processor, "tokenizer", processor)(text, add_special_tokens=False)["input_ids"]
        given = next((at for at, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
        columns["completion_mask"] = [int(at >= given) for at in range(len(ids))]
    return columns


def prepare_dataset(trainer: Any, prepare: Callable[..., Any], raw: Any, args: Sequence[Any]) -> Any:
    """`SFTTrainer._prepare_dataset`, with our labels where TRL has none, and a report of the rows that it drops."""
    if _LABELS_CHATS in vars(trainer):
        vars(trainer)[_LABELS_CHATS] = True
        if "input_ids" not in (raw.column_names or ()):
            raw = raw.map(_label_chat, fn_kwargs={"processor": args[0]})
    prepared = prepare(raw, *args)
    if trainer.lean.label_check != "off":
        _report_dropped_rows(raw, prepared, lambda rows: prepare(rows, *args), args, trainer.lean.label_check)
    return prepared


def _report_dropped_rows(
    raw: Any, prepared: Any, prepare: Callable[[Any], Any], args: Sequence[Any], mode: str
) -> None:
    """TRL drops the rows that truncation has left without labels, in silence. For a stream, count among the first."""
    _, config, packing, _, name = args
    if packing or config.max_length is None:
        return
    if hasattr(raw, "__len__"):
        total, kept, among = len(raw), len(prepared), "the"
    elif compat.is_read_from_tables(raw):  # any other stream may be unable to start again
        total, kept = (sum(1 for _ in rows) for rows in (raw.take(_STREAM_SAMPLE), prepare(raw.take(_STREAM_SAMPLE))))
        among = "the first" if total == _STREAM_SAMPLE else "the"
    else:
        return
    if kept >= total:
        return
    message = (
        f"TRL dropped {total - kept:,} of {among} {total:,} rows of the {name} dataset: within "
        f"max_length={config.max_length} tokens they have no labels. Truncation probably removed their answers; raise "
        "max_length or shorten the prompts."
    )
    if kept == 0 and among == "the" and name == "train" and mode == "error":
        raise NoSupervisedTokensError(message)
    warnings.warn(message, stacklevel=2)
