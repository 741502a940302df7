"""Writing a merged model as an ordinary checkpoint, one shard at a time.

Everything is written to a hidden folder first. That is loaded and compared with the live model, and only then does it
take the place of any earlier model.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from .. import compat
from ..config import parse_bytes
from ..modules.parts import dense_weight, is_4bit, keep_4bit_trainable, own_class, streamer_of, without_peft
from ..modules.sharding import sharding_of
from ..ops.tensors import round_stochastically
from ..utils.distributed import all_agree, is_first_rank, world_size
from ..utils.replacing import replacing
from .companions import (
    complete_source,
    is_a_models_file,
    is_a_weight_file,
    tokenizer_in,
    write_chat_template,
    write_companions,
    write_configs,
)
from .load import load_briefly
from .merge import Merged, Ties, merged_tensors, skipped_on_loading, under_stored_names
from .note import CONFIG, Outputs, difference_from, frozen_dtype, outputs_of, plain_attention
from .saved import adapter_folder, load_adapter
from .shards import write_shards
from .source import mapped_files, provenance_of


def save_merged(
    model: nn.Module | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "2GB",
    **load_options: Any,
) -> None:
    """Save the model with its active adapters merged in, under the names and in the files of an ordinary checkpoint.

    A quantised base is dequantised first, because those are the weights that the adapters were trained against. The
    live model does not change. In a run on several ranks, call this on all of them; the first one writes.

    Args:
        model: a PEFT model, a plain one, or the folder of a saved adapter, whose base is then loaded as it was in
            training and checked to be the same.
        folder: where to save. An earlier model there is replaced only once the new one is complete and checked.
        tokenizer: a tokenizer or processor to save beside the model. The tokens with which its chat template ends an
            answer are added to those that stop generation. By default it is the trainer's, or the one beside the
            adapter, or else the base's.
        dtype: of the saved weights. By default that of the base model. Changed weights are rounded stochastically.
        max_shard_size: the largest file, which is also about the most memory that saving needs.
        load_options: for loading a saved adapter's base, as in `load_model`. An adapter that a lean trainer did not
            train needs `load_in_4bit` or `quantization_config` if its base was quantised.
    """
    compat.require(compat.EXPORTING)
    folder = Path(folder).resolve()
    shard_size = parse_bytes(max_shard_size, "max_shard_size")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype is {dtype!r}; use a floating-point type such as torch.bfloat16, or None.")
    if folder.is_file() or (folder / CONFIG).exists():
        what = "is a file" if folder.is_file() else "holds an adapter, which from_pretrained would apply a second time"
        raise ValueError(f"{folder} {what}. Choose another folder for the merged model.")
    trust = load_options.get("trust_remote_code")
    if isinstance(model, str | os.PathLike):
        given = Path(model).expanduser()
        adapter = adapter_folder(given)
        model = load_adapter(adapter, load_options)
        for place in (adapter, given, *[adapter.parent] * (adapter.parent / "training_args.bin").is_file()):
            tokenizer = tokenizer or tokenizer_in(place, trust)
    elif load_options:
        raise TypeError(f"save_merged takes {next(iter(load_options))!r} only with the folder of a saved adapter.")
    model = _unwrapped(model)
    base = _base_of(model)
    _require_independence(base, folder)
    if any(is_4bit(module) and dense_weight(module) is None for module in base.modules()):
        keep_4bit_trainable(base)  # an evaluation on a CPU has repacked the weights
    writer = _Writer(base, dtype, shard_size, outputs_of(model))
    tensors, succeeded = writer.tensors(), False
    try:
        if is_first_rank():
            writer.write(tensors, folder, tokenizer or _default_tokenizer(base, folder, trust))
        succeeded = True
    finally:
        if sharding_of(base):
            for _ in tensors:  # the other ranks' part in gathering, or what remains of ours after a failure
                pass
        succeeded = all_agree(succeeded, base.device if world_size() > 1 else torch.device("cpu"))
    if not succeeded:
        raise OSError(f"The first rank could not write {folder}; see its error.")


def _unwrapped(model: Any) -> Any:
    while not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module  # inside DDP's or DeepSpeed's wrapper
    return model


def _require_independence(base: PreTrainedModel, folder: Path) -> None:
    source = provenance_of(base).folder
    places = [*([source.resolve()] if source else []), *(file.parent for file in mapped_files(base))]
    if folder in places and (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds the checkpoint that the model was loaded from, on which the model and its saved adapters "
            "depend. Choose another folder for the merged model."
        )


def _default_tokenizer(base: PreTrainedModel, folder: Path, trust_remote_code: bool | None) -> Any:
    """One that the user has saved to the folder, where there is no model yet, is kept."""
    if (trained := provenance_of(base).tokenizer) is not None:
        return trained
    if (folder / "tokenizer_config.json").is_file() and not (folder / "config.json").is_file():
        return None
    return tokenizer_in(complete_source(base), trust_remote_code or compat.is_remote_code(base))


def _base_of(model: Any) -> Any:
    for config in (getattr(model, "peft_config", None) or {}).values():
        method = getattr(config.peft_type, "value", config.peft_type)
        if config.is_prompt_learning or method in ("ADAPTION_PROMPT", "XLORA", "POLY", "SHADOW"):
            raise ValueError(f"A {method} adapter cannot be merged into weights. Save it with save_pretrained.")
        for option in ("alora_invocation_tokens", "arrow_config", "layer_replication"):
            if getattr(config, option, None):
                raise ValueError(f"A LoRA adapter with {option} cannot be merged. Save it with save_pretrained.")
    if not isinstance(base := without_peft(model), PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; pass a transformers model, with or without PEFT adapters.")
    return base


class _Writer:
    def __init__(
        self, base: PreTrainedModel, dtype: torch.dtype | None, shard_size: int, expected: Outputs | None
    ) -> None:
        self.base, self.casts_all, self.shard_size, self.expected = base, dtype is not None, shard_size, expected
        self.dtype = dtype or frozen_dtype(base)
        self.kept_in_fp32 = compat.kept_in_fp32(base, self.dtype)
        self.ties = Ties(base)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        written = set()
        merged = ((each.name, self._cast(each)) for each in merged_tensors(self.base))
        for name, tensor in under_stored_names(self.base, self.ties.without_copies(merged)):
            written.add(name)
            yield name, tensor.contiguous()
        for name, tensor in skipped_on_loading(self.base, written):
            yield name, self._cast(Merged(name, tensor, tensor.dtype, has_changed=False))

    def _cast(self, merged: Merged) -> Tensor:
        """A loader would round a wider tensor to the nearest value, which loses a small update."""
        tensor, dtype = merged.tensor, self.dtype
        if not tensor.is_floating_point():
            return tensor
        if any(re.search(pattern.replace("*", ".*"), merged.name) for pattern in self.kept_in_fp32):
            dtype = merged.dtype or torch.float32
        elif not (self.casts_all or merged.dtype is None):
            is_master = merged.has_changed and merged.dtype.itemsize > dtype.itemsize
            if not is_master:
                dtype = merged.dtype
        if not merged.has_changed or dtype == tensor.dtype:
            return tensor.to(dtype)
        # Seeded by the values, so that tied weights stay equal and the layers round independently.
        seed = zlib.crc32(tensor.flatten()[:256].float().numpy().tobytes())
        return round_stochastically(tensor, dtype, torch.Generator().manual_seed(seed))

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path, tokenizer: Any) -> None:
        source, template = complete_source(self.base), provenance_of(self.base).chat_template
        has_a_model = (folder / "config.json").is_file()
        with replacing(folder, is_a_models_file if has_a_model or tokenizer else is_a_weight_file) as new:
            write_shards(tensors, new, self.shard_size, streamer_of(self.base))
            write_configs(self.base, new, tokenizer, self.dtype, tied=self.ties.hold)
            write_companions(new, source, tokenizer)
            if template:
                write_chat_template(new, template)
            self._check(new, folder)

    def _check(self, new: Path, folder: Path) -> None:
        loaded, report = load_briefly(own_class(self.base), new, plain_attention(self.base))
        lost = sorted(map(str, [*report["missing_keys"], *report["mismatched_keys"]]))
        problem = f"{len(lost):,} of its weights would not load, such as {lost[0]}" if lost else None
        if not problem and self.expected is not None and (error := difference_from(self.expected, loaded)):
            problem = f"its outputs differ from the live model's by {error:.1%}"
        if problem:
            raise ValueError(
                f"The merged model is not the trained one: {problem}. {folder} is as it was. A checkpoint cannot hold "
                "a hook, a replaced module or a setting that is not in the config, so undo any such change first."
            )
