"""Merging a QA-LoRA adapter into an HQQ layer's zero points. Imported only for a model that has such layers.

The weight is (q - zero) * scale, so adding d to a whole group is taking d / scale from its zero point.
"""

from typing import Any

import torch
from peft.tuners.lora.hqq import HqqLoraLinear
from peft.tuners.tuners_utils import check_adapters_to_merge

from ..modules.parts import group_size


class FoldingLoraLinear(HqqLoraLinear):
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name in self.lora_A:
                self._fold(name, +1, safe_merge)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._fold(self.merged_adapters.pop(), -1, False)

    @torch.no_grad()
    def _fold(self, name: str, sign: int, safe: bool) -> None:
        base: Any = self.get_base_layer()
        size, meta = group_size(base), base.meta
        pooled = getattr(self.lora_A[name], "group_size", 1)
        if size is None or pooled % size or "zero" not in meta or "scale" not in meta:
            raise ValueError(
                f"An adapter with groups of {pooled} cannot be folded into this HQQ layer's zero points. That needs "
                "axis=1, plain scales and zeros, and an adapter group that is a multiple of the layer's."
            )
        update = self.get_delta_weight(name)[:, ::size].reshape(meta["zero"].shape).float()
        zero = (meta["zero"].float() - sign * update / meta["scale"].float()).to(meta["zero"].dtype)
        if safe and not zero.isfinite().all():
            raise ValueError(f"Merging the adapter {name!r} would give zero points that are not finite.")
        meta["zero"] = zero
