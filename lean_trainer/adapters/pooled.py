"""QA-LoRA's down projection, which reads its input averaged over each group.

The averages are scaled by the group size, so that it learns at the rates that suit ordinary LoRA.
Multiplying those by P is multiplying the input by P with each column repeated.
`weight` and a state dict give that full matrix, so PEFT saves, loads and merges an ordinary adapter.
"""

import torch
from torch import Tensor, nn


class PooledLinear(nn.Module):
    bias = None

    def __init__(self, full: nn.Linear, group_size: int) -> None:
        """Takes the place of `full`, from whose initial weights it draws its own."""
        super().__init__()
        self.in_features, self.out_features, self.group_size = full.in_features, full.out_features, group_size
        initial = full.weight.detach()[:, ::group_size]
        self.pooled = nn.Parameter(initial.contiguous(), requires_grad=full.weight.requires_grad)

    @property
    def weight(self) -> Tensor:
        return self.pooled.repeat_interleave(self.group_size, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.unflatten(-1, (-1, self.group_size)).sum(-1), self.pooled)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, group_size={self.group_size}"

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self.weight if keep_vars else self.weight.detach()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        full = state_dict.pop(prefix + "weight", None)
        if full is not None:
            first = full[:, :: self.group_size]
            if not torch.equal(first.repeat_interleave(self.group_size, dim=1), full):
                raise ValueError(
                    f"{prefix}weight is not a QA-LoRA adapter with groups of {self.group_size}. Use the group size "
                    "that it was trained with, or load it as an ordinary adapter with PeftModel.from_pretrained."
                )
            state_dict[prefix + "pooled"] = first
        super()._load_from_state_dict(state_dict, prefix, *args)
