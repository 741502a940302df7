"""Writing a merged model as an ordinary checkpoint, one shard at a time.

Everything is written to a hidden folder beside the target, which takes the target's place only when it is complete.
"""

import copy
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from ..config import parse_bytes
from ..utils import system
from ..utils.distributed import all_agree, is_first_rank, sharding_of, world_size
from ..utils.model import without_peft
from ..utils.quantised import dense_weight, is_4bit, keep_4bit_trainable
from ..utils.streamed import streamer_of
from .merge import merged_tensors

_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


def save_merged(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "2GB",
) -> None:
    """Save the model with its active adapters merged in, as a checkpoint that plain `from_pretrained` loads.

    A quantised base is dequantised first, because those are the weights that the adapters were trained against. The
    live model does not change. In a run on several ranks, call this on all of them; the first one writes.

    Args:
        model: a PEFT model, or a plain one.
        folder: where to save. An earlier model there is replaced only once the new one is complete.
        tokenizer: a tokenizer or processor to save beside the model.
        dtype: of the saved weights. By default that of the base model.
        max_shard_size: the largest file, which is also about the most memory that saving needs.
    """
    base, folder = _base_of(model), Path(folder).resolve()
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype is {dtype!r}; use a floating-point type such as torch.bfloat16, or None.")
    if folder.is_file() or (folder / "adapter_config.json").exists():
        what = "is a file" if folder.is_file() else "holds an adapter, which from_pretrained would apply a second time"
        raise ValueError(f"{folder} {what}. Choose another folder for the merged model.")
    if any(is_4bit(module) and dense_weight(module) is None for module in base.modules()):
        keep_4bit_trainable(base)  # an evaluation on a CPU has repacked the weights
    writer = _Writer(base, dtype, parse_bytes(max_shard_size, "max_shard_size"))
    tensors, succeeded = writer.tensors(), False
    try:
        if is_first_rank():
            writer.write(tensors, folder, tokenizer)
        succeeded = True
    finally:
        if sharding_of(base):
            for _ in tensors:  # the other ranks' part in gathering, or what remains of ours after a failure
                pass
        succeeded = all_agree(succeeded, base.device if world_size() > 1 else torch.device("cpu"))
    if not succeeded:
        raise OSError(f"The first rank could not write {folder}; see its error.")


def _base_of(model: Any) -> Any:
    while not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module  # inside DDP's or DeepSpeed's wrapper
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
    def __init__(self, base: PreTrainedModel, dtype: torch.dtype | None, shard_size: int) -> None:
        self.base, self.casts_all, self.shard_size = base, dtype is not None, shard_size
        self.streamer = streamer_of(base)
        if self.streamer is not None and self.streamer.device.type == "cpu":  # a shard counts against the budget there
            self.streamer.keep(0)
            self.shard_size = min(shard_size, int(self.streamer.room / 3))
        frozen = (p.dtype for p in base.parameters() if p.is_floating_point() and p.ndim > 1 and not p.requires_grad)
        self.dtype = dtype or next(frozen, base.dtype)
        self.is_tied = bool(getattr(base.config, "tie_word_embeddings", False))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A tied head is left out if it still equals the embeddings. If it does not, the saved model is untied."""
        ends = self.base.get_input_embeddings(), self.base.get_output_embeddings()
        embeddings, head = (
            {f"{name}.weight" for name, each in self.base.named_modules() if each is end} for end in ends
        )
        digest = None
        for name, tensor in merged_tensors(self.base, self.dtype):
            tensor = (tensor.to(self.dtype) if self.casts_all and tensor.is_floating_point() else tensor).contiguous()
            if self.is_tied and name in embeddings | head:
                own = hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest()
                if name in head and own == digest:
                    continue
                self.is_tied, digest = name not in head, own
            yield name, tensor

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path, tokenizer: Any) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
        try:
            (new := scratch / "new").mkdir()
            self._write_shards(tensors, new)
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            if self.base.can_generate() and self.base.generation_config is not None:
                self.base.generation_config.to_json_file(new / "generation_config.json")
            self._config().save_pretrained(new)  # last, since without it the folder does not load
            _replace(folder, new)
        finally:
            shutil.rmtree(scratch)

    def _write_shards(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        shard: dict[str, Tensor] = {}
        names: list[list[str]] = []
        size = total = 0

        def flush() -> None:
            save_file(shard, folder / str(len(names)), metadata={"format": "pt"})
            names.append(list(shard))
            shard.clear()
            if self.streamer is not None:
                self.streamer.drop_pages()
                system.trim_heap()

        storages: set[int] = set()
        for name, tensor in tensors:
            if shard and size + tensor.nbytes > self.shard_size:
                flush()
                size, storages = 0, set()
            address = tensor.untyped_storage().data_ptr()
            shard[name] = tensor.clone() if address in storages else tensor  # a file's tensors may not share memory
            storages.add(address)
            size, total = size + tensor.nbytes, total + tensor.nbytes
        flush()
        count = len(names)
        files = (
            ["model.safetensors"]
            if count == 1
            else [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
        )
        for index, file in enumerate(files):
            (folder / str(index)).rename(folder / file)
        if count > 1:
            places = {name: file for file, own in zip(files, names, strict=True) for name in own}
            listing = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
            (folder / "model.safetensors.index.json").write_text(listing)

    def _config(self) -> Any:
        config = copy.deepcopy(self.base.config)
        config.architectures = [type(self.base).__name__.removeprefix("FSDP")]
        for each in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            vars(each).pop("quantization_config", None)
            each.dtype = self.dtype
        for each in (config, config.get_text_config()) if getattr(config, "tie_word_embeddings", False) else ():
            each.tie_word_embeddings = self.is_tied
        return config


def _replace(folder: Path, new: Path) -> None:
    """Put `new` in the folder's place. Of what was there, only the files that `new` supersedes are deleted."""
    if not folder.exists():
        new.rename(folder)
        return
    earlier = Path(tempfile.mkdtemp(prefix=f"{folder.name}.earlier-", dir=folder.parent))
    try:
        folder.rename(earlier / "files")
        new.rename(folder)
    finally:
        if not folder.exists():
            (earlier / "files").rename(folder)
        if not (earlier / "files").exists():
            earlier.rmdir()
    for entry in (earlier / "files").iterdir():
        if not _WEIGHT_FILE.fullmatch(entry.name) and not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(earlier)
