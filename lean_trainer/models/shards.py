"""Writing tensors as the safetensors files of a checkpoint, while holding only one file's worth of them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ..utils import system


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_size: int, streamer: Any) -> None:
    if streamer is not None and streamer.device.type == "cpu":  # a shard counts against the budget there
        streamer.keep(0)
        shard_size = min(shard_size, int(streamer.room / 3))
    shard: dict[str, Tensor] = {}
    names: list[list[str]] = []
    size = total = parameters = 0

    def flush() -> None:
        save_file(shard, folder / str(len(names)), metadata={"format": "pt"})
        names.append(list(shard))
        shard.clear()
        if streamer is not None:
            streamer.drop_pages()
            system.trim_heap()

    storages: set[int] = set()
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_size:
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
        ["model.safetensors"] if count == 1 else [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    )
    for index, file in enumerate(files):
        (folder / str(index)).rename(folder / file)
    if count > 1:
        places = {name: file for file, own in zip(files, names, strict=True) for name in own}
        metadata = {"total_parameters": parameters, "total_size": total}
        listing = json.dumps({"metadata": metadata, "weight_map": places}, indent=2)
        (folder / "model.safetensors.index.json").write_text(listing)
