"""The saving that fuses RMS norms, gated MLPs and rotary embeddings."""

from contextlib import AbstractContextManager

from torch import nn

from ..core import Capabilities, Pack, Record, RunContext, Saving, switched_off
from ..plan import Decision, counted
from ..utils.fallback import Switch
from ..utils.probing import plain_settings
from .gated_mlp import FusedMlp, find_mlps
from .install import FusedForward, installed
from .lora import why_layers_stay
from .rms_norm import find_norms, norm_forwards
from .rope import rope_forwards


class FusedLayers(Saving):
    name = Switch.FUSED_LAYERS

    def setup(self, model: nn.Module, context: RunContext, capabilities: Capabilities) -> None:
        config = context.config
        if config.fused_layers is None and not config.fused_lora:
            self.obstacle = "it follows fused_lora=False; set fused_layers=True to turn it on"
        else:
            self.obstacle = switched_off(self.name) if config.fused_layers is False else why_layers_stay(context)
        self.model, self.foreign = model, capabilities.origin.around_foreign
        self._find()
        if not (self.obstacle or self.norms or self.mlps):
            self.obstacle = "the model has no plain RMS norm or gated MLP, or has other code in place of their forwards"

    def _find(self) -> None:
        norms, mlps = ([], []) if self.obstacle else (find_norms(self.model), find_mlps(self.model))
        self.norms = [(module, formula) for module, formula in norms if module not in self.foreign]
        self.mlps = [(module, form) for module, form in mlps if module not in self.foreign]
        self.forwards: list[FusedForward] = [
            *norm_forwards(self.norms),
            *(FusedMlp(module, form) for module, form in self.mlps),
        ]
        activations = [
            child for mlp, form in self.mlps for name, child in mlp.named_children() if name not in form.names
        ]
        modules = [*(forward.module for forward in self.forwards), *activations]
        self.settings = [(vars(module), name, value) for module in modules for name, value in plain_settings(module)]
        self.forwards += [] if self.obstacle else rope_forwards(self.model, self.foreign)

    def apply(self, pack: Pack) -> AbstractContextManager[None]:
        if any(attributes.get(name) is not value for attributes, name, value in self.settings):
            self._find()  # a callback has changed an epsilon, a dropout rate or the like
        return installed(self.forwards, pack.record)

    def status(self, record: Record) -> dict[str, Decision]:
        if not record.counts:
            return {self.name: Decision(True, f"{len(self.norms)} RMS norms and {len(self.mlps)} gated MLPs found")}
        norms, mlps = len(record.noted("fused norm")), len(record.noted("fused MLP"))
        text = f"{norms} of {len(self.norms)} RMS norms and {mlps} of {len(self.mlps)} gated MLPs fused"
        if norms < len(self.norms) or mlps < len(self.mlps):
            text += "; the others did not run, or have hooks, kernels or unfused adapters"
        if ropes := len(record.noted("fused rotary embedding")):
            text += f"; so is the rotary embedding of {counted(ropes, 'layer')}"
        return {self.name: Decision(bool(norms or mlps), text)}
