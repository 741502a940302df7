"""What a saved adapter knows of its base: how that was loaded, and enough to prove a rebuilt model the same.

PEFT's config names the base, and nothing more. The note stands under `auto_mapping`, which is PEFT's field for finding
the base, and whose other keys PEFT and vLLM ignore.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..utils import compat
from ..utils.model import is_causal_lm, without_peft
from ..utils.nf4 import NF4Stack
from ..utils.quantised import is_quantised
from .fingerprint import digest, fingerprint
from .outputs import Outputs, outputs_of
from .source import hub_place, provenance_of

CONFIG = "adapter_config.json"
NOTE = "base_model_loading"
Note = dict[str, Any]


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """The configs of its adapters, by name."""
    return getattr(model, "peft_config", None) or {}


def note_base(model: nn.Module, proof: Note | None = None) -> None:
    """In the adapters' configs, from where `save_pretrained` writes it."""
    base = without_peft(model)
    for name, config in adapters_of(model).items() if isinstance(base, PreTrainedModel) else ():
        config.auto_mapping = _mapping(model, name, proof or {})
        if config.task_type is None and is_causal_lm(model) and base.can_generate():
            config.task_type = "CAUSAL_LM"  # without one, PEFT writes its own `auto_mapping`


def note_base_in(folder: Path, model: nn.Module, proof: Note) -> None:
    """In the configs that have just been saved there."""
    for name in adapters_of(model) if isinstance(without_peft(model), PreTrainedModel) else ():
        file = folder_of_adapter(folder, name) / CONFIG
        if file.is_file():
            fields = json.loads(file.read_text(encoding="utf-8")) | {"auto_mapping": _mapping(model, name, proof)}
            file.write_text(json.dumps(fields, indent=2, sort_keys=True), encoding="utf-8")


def folder_of_adapter(folder: Path, name: str) -> Path:
    return folder / name if (folder / name / CONFIG).is_file() else folder


def proof_of(model: nn.Module, is_for_later: bool = False) -> Note:
    """Sharded ranks call this together. The adapter may change before a proof that `is_for_later` is saved."""
    base, configs = without_peft(model), adapters_of(model).values()
    if not configs or not isinstance(base, PreTrainedModel) or any(each.is_prompt_learning for each in configs):
        return {}
    proof: Note = {"fingerprint": fingerprint(base, _dtype_of(base))}
    if (outputs := outputs_of(model)) is not None:
        rows = [" ".join(f"{value:.6g}" for value in row) for row in outputs.values.tolist()]
        proof |= {"outputs": rows, "outputs_are_rough": outputs.is_rough}
    if is_for_later:
        proof["adapter"] = digest_of(model, active_adapters(model)[0])
    return proof


def digest_of(model: nn.Module, name: str) -> str:
    from peft import get_peft_model_state_dict

    return digest(get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False))


def noted_outputs(note: Note) -> Outputs:
    return Outputs(torch.tensor([list(map(float, row.split())) for row in note["outputs"]]), note["outputs_are_rough"])


def active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def _dtype_of(base: PreTrainedModel) -> torch.dtype:
    """In which the base has to be loaded. A quantised one's dense weights may have been widened since."""
    if getattr(base.config, "quantization_config", None) and base.config.dtype:
        return base.config.dtype
    return frozen_dtype(base)


def frozen_dtype(base: PreTrainedModel) -> torch.dtype:
    """That of the first frozen matrix, since weights that train may be master weights in fp32."""
    matrices = (each for each in base.parameters() if not is_quantised(each) and each.ndim > 1)
    return next((each.dtype for each in matrices if not each.requires_grad), base.dtype)


def _mapping(model: nn.Module, name: str, proof: Note) -> Note:
    base, active = without_peft(model), active_adapters(model)
    settings = getattr(base.config, "quantization_config", None)
    if settings is not None and not isinstance(settings, dict):
        settings = settings.to_dict()
    known = provenance_of(base)
    config = json.loads(base.config.to_json_string())
    config.pop("quantization_config", None)
    note = {
        "dtype": str(_dtype_of(base)).removeprefix("torch."),
        "quantization_config": json.loads(json.dumps(settings, default=str)),
        "quantised_experts": any(isinstance(each, NF4Stack) for each in base.parameters()),
        "quantised_by_hand": settings is None and any(map(is_quantised, base.parameters())),
        "hub": hub_place(known.folder),
        "config": config,
        "attention": plain_attention(base),
        "chat_template": known.chat_template,
        "active_with": [each for each in active if each != name] if name in active else [],
        **(proof if active == [name] else {key: proof[key] for key in proof.keys() & {"fingerprint"}}),
    }
    kind = own_class(base)
    return {"base_model_class": kind.__name__, "parent_library": kind.__module__, NOTE: note}


def own_class(model: nn.Module) -> Any:
    """Without the subclass that FSDP makes."""
    return next(each for each in type(model).__mro__ if not each.__name__.startswith("FSDP"))


def plain_attention(base: PreTrainedModel) -> str:
    """An implementation that runs anywhere and computes the same. Only `sdpa` leaves out a softcap."""
    names = set(map(compat.attention_name, (base.config, base.config.get_text_config())))
    return "sdpa" if names == {"sdpa"} else "eager"
