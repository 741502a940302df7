"""What is in the output folders already: nothing, an unfinished run to go on with, or something not to replace.

A run keeps a record beside its checkpoints. Its name begins with an underscore, so `Trainer` does not upload it.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers.trainer_utils import get_last_checkpoint

from ..utils.distributed import world_size
from .options import Settings

_RECORD = "_run.json"
# These may change between an interruption and the resumption, since they do not change the weights.
_FREE = re.compile(
    r"(hub|log|logging|dataloader|ddp)_(?!drop_last)\w+|\w+_checkpointing|checkpointing|\w+_dir|push_to_hub|report_to"
    r"|run_name|disable_tqdm|save_total_limit|per_device_eval_batch_size|overwrite|verify|config|traceback"
    r"|dataset|eval_dataset|split|columns|skip_bad_rows"  # the tokens stand for these
)


class Folder:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.path, self.merged = settings, settings.output_dir, settings.merged_dir
        self.record: dict[str, Any] = {}
        if (self.path / _RECORD).is_file():
            self.record = json.loads((self.path / _RECORD).read_text(encoding="utf-8"))

    def check_places(self) -> None:
        """Before any work."""
        base, given = Path(self.settings.options.model).resolve(), self.settings.training.get("resume_from_checkpoint")
        if self.path.resolve() == self.merged.resolve() or base in (self.path.resolve(), self.merged.resolve()):
            raise ValueError("--model, --output_dir and --merged_dir must be three different folders.")
        if (self.merged / "adapter_config.json").exists() or (self.path / "config.json").exists():
            raise ValueError(
                f"{self.path} is for an adapter and {self.merged} for a whole model, but one holds the other."
            )
        if given and self.path.resolve() in Path(given).resolve().parents:
            raise ValueError("Leave out --resume_from_checkpoint to go on with a run, or give another --output_dir.")
        if self.record.get("is_finished", True):
            self._require_free("holds a finished model")
        for folder in (self.path, self.merged):
            nearest = next(each for each in (folder.resolve(), *folder.resolve().parents) if each.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise ValueError(f"{folder} cannot be written, as {nearest} is no folder that you may write to.")

    def _require_free(self, what: str) -> None:
        taken = [self.path] * bool(self._checkpoints() or (self.path / "adapter_config.json").exists())
        taken += [self.merged] * (self.merged / "config.json").exists()
        if taken and not self.settings.options.overwrite:
            raise ValueError(f"{taken[0]} {what}. Give another --output_dir, or replace it with --overwrite.")

    def _checkpoints(self) -> list[Path]:
        return [each for each in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", each.name)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / "_run.lock").acquire(timeout=0)
        except Timeout:
            raise ValueError(f"Another run is writing to {self.path}. Give another --output_dir.") from None
        with lock:
            yield

    def identity(self, tokens: str) -> dict[str, Any]:
        """All that decides the weights. `tokens` is a digest of the data."""
        given = asdict(self.settings.options) | self.settings.training | self.settings.precision()
        given["processes"] = world_size()
        given |= {"the data": tokens, "embedding_learning_rate": self.settings.lean.embedding_learning_rate}
        return json.loads(json.dumps({name: given[name] for name in given if not _FREE.fullmatch(name)}, default=str))

    def checkpoint_for(self, identity: Mapping[str, Any]) -> str | None:
        """The one to resume from. If there is none, the folders may be written afresh."""
        if self.record.get("is_finished", True):
            return None
        earlier = self.record["identity"]
        if changed := sorted(name for name in {*earlier, *identity} if earlier.get(name) != identity.get(name)):
            self._require_free(f"holds an unfinished run that differs in {', '.join(changed)}")
            return None
        if self.record["merged_dir"] != str(self.merged.resolve()) and (self.merged / "config.json").exists():
            self._require_free(f"holds an unfinished run, and {self.merged} a model that it was not to replace")
        return get_last_checkpoint(self.path)

    def begin(self, identity: Mapping[str, Any], before: Mapping[str, Any]) -> None:
        """An earlier model stays until the new one replaces it."""
        for checkpoint in self._checkpoints():
            shutil.rmtree(checkpoint)
        self.record = {"identity": identity, "merged_dir": str(self.merged.resolve()), "before": before}
        self._write(is_finished=False)

    def finish(self) -> None:
        self._write(is_finished=True)

    def _write(self, is_finished: bool) -> None:
        partial = self.path / f"{_RECORD}.partial"
        partial.write_text(json.dumps(self.record | {"is_finished": is_finished}, indent=1), encoding="utf-8")
        partial.replace(self.path / _RECORD)
