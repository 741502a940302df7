"""The saving that fuses RMS norms and gated MLPs."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision
from ..utils.probing import settings_of
from .gated_mlp import find_mlps, fused_mlps
from .lora import why_layers_stay
from .rms_norm import find_norms, fused_norms


class FusedLayers(Saving):
    name = "fused_layers"

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        config = context.config
        if config.fused_layers is None and not config.fused_lora:
            self.obstacle = "it follows fused_lora=False; set fused_layers=True to turn it on"
        else:
            self.obstacle = switched_off(self.name) if config.fused_layers is False else why_layers_stay(context)
        self.model = model
        self._find()
        if not (self.obstacle or self.norms or self.mlps):
            self.obstacle = "the model has no plain RMS norm or gated MLP, or has other code in place of their forwards"

    def _find(self) -> None:
        self.norms, self.mlps = ([], []) if self.obstacle else (find_norms(self.model), find_mlps(self.model))
        self.settings = self._settings()

    def _settings(self) -> list[str]:
        activations = [
            child for mlp, form in self.mlps for name, child in mlp.named_children() if name not in form.names
        ]
        return list(map(settings_of, [*(module for module, _ in (*self.norms, *self.mlps)), *activations]))

    @contextmanager
    def apply(self, pack: Pack) -> Iterator[None]:
        if self._settings() != self.settings:  # a callback has changed an epsilon, a dropout rate or the like
            self._find()
        with fused_norms(self.norms, pack.record), fused_mlps(self.mlps, pack.record):
            yield

    def status(self, record: Record) -> dict[str, Decision]:
        if not record.counts:
            return {self.name: Decision(True, f"{len(self.norms)} RMS norms and {len(self.mlps)} gated MLPs found")}
        norms, mlps = len(record.noted("fused norm")), len(record.noted("fused MLP"))
        text = f"{norms} of {len(self.norms)} RMS norms and {mlps} of {len(self.mlps)} gated MLPs fused"
        if norms < len(self.norms) or mlps < len(self.mlps):
            text += "; the others did not run, or have hooks, kernels or unfused adapters"
        return {self.name: Decision(bool(norms or mlps), text)}
