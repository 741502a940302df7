"""Writing a merged model as an ordinary checkpoint, one shard at a time.

Everything is written to a hidden folder first, and takes its place only when it is complete.
"""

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
from .configs import write_configs
from .merge import merged_tensors
from .saved import CONFIG, load_adapter, tokenizer_for
from .stored import Ties, skipped_on_loading, under_stored_names

_WEIGHT_FILE = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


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
            training.
        folder: where to save. An earlier model there is replaced only once the new one is complete.
        tokenizer: a tokenizer or processor to save beside the model. The tokens with which its chat template ends an
            answer are added to those that stop generation. For an adapter's folder, it is by default the one there.
        dtype: of the saved weights. By default that of the base model.
        max_shard_size: the largest file, which is also about the most memory that saving needs.
        load_options: for loading a saved adapter's base, as in `load_model`. An adapter that a lean trainer did not
            train needs `load_in_4bit` or `quantization_config` if its base was quantised.
    """
    folder = Path(folder).resolve()
    shard_size = parse_bytes(max_shard_size, "max_shard_size")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype is {dtype!r}; use a floating-point type such as torch.bfloat16, or None.")
    if folder.is_file() or (folder / CONFIG).exists():
        what = "is a file" if folder.is_file() else "holds an adapter, which from_pretrained would apply a second time"
        raise ValueError(f"{folder} {what}. Choose another folder for the merged model.")
    if isinstance(model, str | os.PathLike):
        adapter = Path(model).expanduser()
        model = load_adapter(adapter, load_options)
        tokenizer = tokenizer_for(adapter, model, load_options) if tokenizer is None else tokenizer
    elif load_options:
        raise TypeError(f"save_merged takes {next(iter(load_options))!r} only with the folder of a saved adapter.")
    base = _base_of(model)
    if any(is_4bit(module) and dense_weight(module) is None for module in base.modules()):
        keep_4bit_trainable(base)  # an evaluation on a CPU has repacked the weights
    writer = _Writer(base, dtype, shard_size)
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
        self.ties = Ties(base)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        written = set()
        merged = ((name, self._cast(tensor)) for name, tensor in merged_tensors(self.base, self.dtype))
        for name, tensor in under_stored_names(self.base, self.ties.without_copies(merged)):
            written.add(name)
            yield name, tensor.contiguous()
        for name, tensor in skipped_on_loading(self.base, written):
            yield name, self._cast(tensor)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if self.casts_all and tensor.is_floating_point() else tensor

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path, tokenizer: Any) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists, as that may be a mount point, or the only place that can be written.
        place = folder if folder.exists() else folder.parent
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=place))
        try:
            (new := scratch / "new").mkdir()
            self._write_shards(tensors, new)
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            write_configs(self.base, new, tokenizer, self.dtype, tied=self.ties.hold)
            _replace(folder, new)
        finally:
            shutil.rmtree(scratch)

    def _write_shards(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        shard: dict[str, Tensor] = {}
        names: list[list[str]] = []
        size = total = parameters = 0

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
            size += tensor.nbytes
            total += tensor.nbytes
            parameters += tensor.numel()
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
            metadata = {"total_parameters": parameters, "total_size": total}
            listing = json.dumps({"metadata": metadata, "weight_map": places}, indent=2)
            (folder / "model.safetensors.index.json").write_text(listing)


def _replace(folder: Path, new: Path) -> None:
    """Move the new files in, and delete only those that they supersede. A failure puts everything back.

    The folder itself stays, as it may be a working directory. It does not load without its config, so that is the
    first file to leave and the last to arrive.
    """
    if not folder.exists():
        new.rename(folder)
        return
    arriving = sorted((each.name for each in new.iterdir()), key="config.json".__eq__)
    leaving = [each.name for each in folder.iterdir() if each.name in arriving or _WEIGHT_FILE.fullmatch(each.name)]
    earlier = Path(tempfile.mkdtemp(prefix="earlier-", dir=folder))
    moves = [(folder / name, earlier / name) for name in sorted(leaving, key="config.json".__ne__)]
    moves += [(new / name, folder / name) for name in arriving]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.rename(source)
        earlier.rmdir()
        raise
    shutil.rmtree(earlier)
