"""The savings that are the same for every piece: the lazy head, fused LoRA and fused norms."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from .adapters.lora import fused_lora, lora_layers, obstacle
from .adapters.norms import find_norms, fused_norms
from .config import LeanConfig
from .loss.heads import LazyHead, find_head, is_linear
from .loss.source import LossOptions
from .plan import Plan
from .setting import Setting


class Savings:
    def __init__(self, model: nn.Module, config: LeanConfig, setting: Setting, plan: Plan) -> None:
        self.setting, self.plan = setting, plan
        self.options = LossOptions(config.loss_chunk_tokens, on_dense=lambda why: plan.fall_back("fused_loss", why))
        self.head = self._lazy_head(model, config)
        self.adapters, self.norms = [], []
        self.unfused = self._why_no_fused_layers(config)
        if not self.unfused:
            # A custom loss may call `eval()`, on which a model with kernels resets its norms' forwards in mid-step.
            may_reset = setting.stock_objective and getattr(model, "use_kernels", False)
            self.norms = [] if may_reset else find_norms(model)
            replayed = self.head.head if self.head else None  # it dequantises once for all chunks
            self.adapters = [layer for layer in lora_layers(model) if layer is not replayed]
        self.describe_layers()

    def _lazy_head(self, model: nn.Module, config: LeanConfig) -> LazyHead | None:
        head, setting = find_head(model), self.setting
        reason = "fused_loss=False" if not config.fused_loss else setting.unsupported
        if head is None or reason:
            self.plan.off("fused_loss", reason or "the model has no language-model head")
            return None
        if setting.sharding == "ZeRO-3" and not is_linear(head):
            self.plan.off("fused_loss", "a head that is not plainly linear cannot be replayed under ZeRO-3")
            return None
        self.plan.on("fused_loss", "the logits are made a chunk at a time, for supervised tokens only")
        return LazyHead(head, self.options, copy=setting.sharding == "FSDP")

    def _why_no_fused_layers(self, config: LeanConfig) -> str | None:
        if not config.fused_lora:
            return "fused_lora=False"
        if self.setting.sharding:
            return f"{self.setting.sharding} shards the weights"
        return "torch.compile fuses these layers itself" if self.setting.compiled else self.setting.unsupported

    def describe_layers(self) -> None:
        if self.unfused:
            self.plan.off("fused_lora", self.unfused)
            return
        obstacles = Counter(map(obstacle, self.adapters))
        fused = obstacles.pop(None, 0)
        notes = [f"{fused} of {len(self.adapters)} LoRA layers fused" if self.adapters else "no LoRA layers"]
        notes += [f"{count} left to PEFT because {why}" for why, count in obstacles.items()]
        notes += [f"{len(self.norms)} RMS norms fused"] if self.norms else []
        (self.plan.on if fused else self.plan.off)("fused_lora", "; ".join(notes))

    @contextmanager
    def layers(self) -> Iterator[None]:
        with fused_lora(self.adapters), fused_norms(self.norms):
            yield

    def lazy_logits(self, *, replay: bool = False, evaluating: bool = False) -> AbstractContextManager[None]:
        return nullcontext() if self.head is None else self.head.installed(replay=replay, evaluating=evaluating)

    def note_unused_head(self) -> None:
        if self.head is not None and not self.head.called:
            self.plan.off("fused_loss", "this loss does not call the model's head")
