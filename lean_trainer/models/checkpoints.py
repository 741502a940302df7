"""Trainer's checkpoints and saved models, written so that they are whole, appear at once and hold no secret.

Resuming
    Putting a checkpoint's weights back into the live model, for resuming and for `load_best_model_at_end`. Every stored
    tensor must find its place, and every weight that trains must be written to. That is read off the weights' version
    counters, so it holds however a library names or converts them.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from .. import compat
from ..adapters.prepare import adapters_of, describe_unsaved, unsaved_weights
from ..memory.store import sweeping_homes
from ..modules.parts import streamer_of, without_peft
from ..modules.sharding import FSDP, sharding_of, write_own_part
from ..utils.patch import swap
from ..utils.replacing import move_in, replacing
from ..utils.system import MappedFiles
from .companions import is_a_weight_file, write_chat_template
from .merge import under_stored_names
from .note import CONFIG, Note, active_adapters, folder_of_adapter, note_base_in
from .shards import write_shards
from .source import ONE_AT_A_TIME, Checkpoint, provenance_of, weight_files

PROMPT_ENCODER = "prompt_encoder.safetensors"  # the weights behind a tuned prompt, of which PEFT saves only the result
_STAGING = "_partial_checkpoint"  # Trainer does not upload what begins with an underscore
_LARGEST_SHARD = 2 << 30
_SECRET_NAME = re.compile(r"token|.*(hub|auth)_token")


def restore(model: nn.Module, folder: Path) -> None:
    files, adapters = weight_files(folder), _saved_adapters(model, folder)
    if adapters:
        load_adapter_weights(model, adapters, folder)
    elif files:
        with _expecting_every_weight(model, folder) as unplaced:
            unplaced += _load_whole(model, Checkpoint(files))
    else:
        raise ValueError(f"Can't find a valid checkpoint at {folder}: it holds no weights for this model.")


def _saved_adapters(model: nn.Module, folder: Path) -> dict[str, Path]:
    if not adapters_of(model):
        return {}
    found = {file.parent.name: file.parent for file in sorted(folder.glob(f"*/{CONFIG}"))}
    if (folder / CONFIG).is_file():
        found["default" if found or "default" in adapters_of(model) else active_adapters(model)[0]] = folder
    return found


def load_adapter_weights(model: Any, adapters: Mapping[str, Path], folder: Path) -> None:
    from peft.utils import load_peft_weights

    load = _load_shards if sharding_of(model) else _load_adapter
    with _expecting_every_weight(model, folder) as unplaced:
        for name, place in adapters.items():
            if name not in adapters_of(model):
                trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
                model.load_adapter(str(place), name)
                for parameter in trained:
                    parameter.requires_grad_(True)
                continue
            stored = load_peft_weights(str(place), device="cpu")
            with sweeping_homes(MappedFiles().whole_files(stored.values())):
                unplaced += load(model, name, stored)
        if (folder / PROMPT_ENCODER).is_file():
            unplaced += model.load_state_dict(load_file(folder / PROMPT_ENCODER), strict=False).unexpected_keys


@torch.no_grad()
def _load_adapter(model: Any, name: str, stored: dict[str, Tensor]) -> list[str]:
    """Returns the names that find no place."""
    from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict

    unexpected = set_peft_model_state_dict(model, stored, name).unexpected_keys
    unplaced = [key for key in unexpected if ".modules_to_save." not in key]  # PEFT stores a resized one twice
    if not unplaced or model.peft_config[name].is_prompt_learning:
        return []
    # For some families, PEFT's conversion of older adapters garbles names that were right.
    live = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if not live.keys() >= stored.keys():
        return unplaced
    for key, tensor in stored.items():
        live[key].copy_(tensor)
    return []


def has_whole_adapters(model: nn.Module, folder: Path) -> bool:
    """Whether the ranks of a model under FSDP can take all that trains from the adapters' files."""
    names = _saved_adapters(model, folder)
    if sharding_of(model) != FSDP or without_peft(model) is model:
        return False
    if not names or not set(names) <= set(adapters_of(model)):
        return False
    if any(adapters_of(model)[name].is_prompt_learning for name in names):  # its encoder is not in those files
        return False
    stored = {weight for name in names for weight in _as_stored(model, name).values()}
    return all(weight in stored for weight in model.parameters() if weight.requires_grad)


def _as_stored(model: nn.Module, name: str) -> dict[str, Tensor]:
    """An adapter's own weights by their names in its file. PEFT would gather copies, so it renames stand-ins."""
    from peft.utils import get_peft_model_state_dict

    weights = model.state_dict(keep_vars=True)
    stand_ins = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in weights.items()}
    originals = {stand_ins[key]: each for key, each in weights.items()}
    renamed = get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=False)
    return {key: originals[each] for key, each in renamed.items() if each in originals}


@torch.no_grad()
def _load_shards(model: nn.Module, name: str, stored: dict[str, Tensor]) -> list[str]:
    """Returns the names that find no place.

    accelerate 1.13 would load only the first rank's shards of an adapter, and 1.16 skips the names that do not match.
    """
    live = model.state_dict(keep_vars=True) | _as_stored(model, name)
    placed = [key for key, tensor in stored.items() if key in live and live[key].shape == tensor.shape]
    for key in placed:
        write_own_part(live[key], stored[key])
    return list(stored.keys() - placed)


@contextmanager
def _expecting_every_weight(model: nn.Module, folder: Path) -> Iterator[list[str]]:
    """Gives a list for the names of the stored tensors that find no place."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad and each.numel()}
    before = {name: (compat.version(each), each.data_ptr()) for name, each in trained.items()}
    unplaced: list[str] = []
    yield unplaced
    now = dict(model.named_parameters())
    untouched = [name for name, each in trained.items() if (compat.version(each), each.data_ptr()) == before[name]]
    missing = [name for name in untouched if now.get(name) is trained[name]]
    problems = [f"{_some(unplaced)} of its tensors find no place in the model"] if unplaced else []
    if missing:
        problems.append(f"it lacks {_some(missing)} of the weights that train")
    if problems:
        raise ValueError(
            f"The checkpoint in {folder} is not this model's: {', and '.join(problems)}. Build the model and its "
            "adapters as in the run that wrote it."
        )


def _some(names: Collection[str]) -> str:
    return f"{len(names):,} (such as {min(names)})"


def _load_whole(model: nn.Module, checkpoint: Checkpoint) -> Collection[str]:
    """Returns the names that find no place. transformers converts them from the stored form, as when it loads."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "hf_quantizer", None) is not None:
        return model.load_state_dict(checkpoint.tensors, strict=False).unexpected_keys
    conversions = compat.conversions_of(model)
    settings = compat.LoadSettings(device_map={"": "cpu"} | ONE_AT_A_TIME, weight_mapping=conversions)
    with ExitStack() as stack:
        stack.enter_context(swap(model, compat.WEIGHT_CONVERSIONS, None))
        for module in model.modules():
            for method in ("register_parameter", "register_buffer"):
                stack.enter_context(swap(module, method, partial(_copy_in, checkpoint, module)))
        account = compat.convert_and_load(model, checkpoint.lazily(list(checkpoint.tensors)), settings)[0]
    return [*account.unexpected_keys, *(name for name, *_ in account.mismatched_keys), *account.conversion_errors]


@torch.no_grad()
def _copy_in(checkpoint: Checkpoint, module: nn.Module, name: str, value: Tensor, persistent: bool = True) -> None:
    """A frozen weight is written only if it differs, so that one which is mapped from a file stays so."""
    own = getattr(module, name)
    if own.requires_grad or not own.is_cpu or not own.equal(value):
        own.copy_(value)
    if type(own.data) is Tensor and (pages := checkpoint.mapped.pages_of(own.data)) is not None:
        pages.drop()
    checkpoint.release()


def checkpoint_to_resume(args: TrainingArguments) -> str | None:
    """The one that the arguments name. `True` asks for the last one, and starts afresh if there is none yet."""
    given = args.resume_from_checkpoint
    if str(given).lower() == "true":
        if not Path(args.output_dir).is_dir():
            return None
        return get_last_checkpoint(args.output_dir)
    if not given or str(given).lower() == "false":
        return None
    return str(given)


class _Secret(str):
    """A token, which is None wherever it is pickled, as in `training_args.bin`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def hide_tokens(args: object) -> None:
    """Hide each token in the arguments' attributes, and in any dict among them, such as TRL's `model_init_kwargs`."""
    settings: Any = args if isinstance(args, dict) else vars(args)
    for name, value in settings.items():
        if type(value) is str and _SECRET_NAME.fullmatch(str(name)):
            settings[name] = _Secret(value)
        elif isinstance(value, dict):
            hide_tokens(value)


def save_model(trainer: Trainer, folder: Path, stock: Callable[..., None], proof: Note) -> None:
    """Save the model, on the rank that writes. `stock` is Trainer's own way to save the model to a folder."""
    model, base = trainer.model, without_peft(trainer.model)
    with replacing(folder, is_a_weight_file) as new:
        if (folder / "README.md").is_file():  # which PEFT adds to
            shutil.copy(folder / "README.md", new)
        keep_unfrozen_weights(model, will_be_sharded=False)  # a callback may have unfrozen some
        if _is_saved_in_shards(model):
            _save_in_shards(model, new, stock)
        else:
            with sweeping_homes():
                stock(str(new))
        note_base_in(new, model, proof)
        _add_prompt_encoder(new, model)
        if isinstance(base, PreTrainedModel) and (template := provenance_of(base).chat_template):
            write_chat_template(new, template)


def _is_saved_in_shards(model: nn.Module) -> bool:
    """`save_pretrained` would hold all the weights of a streamed model at once."""
    is_whole = isinstance(model, PreTrainedModel) and not adapters_of(model)
    is_dense = getattr(model, "hf_quantizer", None) is None
    return is_whole and is_dense and streamer_of(model) is not None and not compat.why_lost(compat.EXPORTING)


def _save_in_shards(model: Any, folder: Path, stock: Callable[..., None]) -> None:
    stock(str(folder), state_dict={})  # the configs, the tokenizer and the arguments
    for file in folder.glob("model*.safetensors"):
        file.unlink()
    copies = getattr(model, "all_tied_weights_keys", None) or {}
    tensors = model.state_dict(keep_vars=True)
    own = ((name, each.detach().cpu()) for name, each in tensors.items() if tensors.get(copies.get(name)) is not each)
    stored = ((name, each.contiguous()) for name, each in under_stored_names(model, own))
    write_shards(stored, folder, _LARGEST_SHARD, streamer_of(model))


def keep_unfrozen_weights(model: nn.Module, will_be_sharded: bool) -> None:
    """From now on, the model's `save_pretrained` also saves the weights that were unfrozen beside its adapter."""
    if "save_pretrained" in vars(model) or not (names := list(unsaved_weights(model))):
        return
    if will_be_sharded:
        raise ValueError(describe_unsaved(names))
    vars(model)["save_pretrained"] = partial(_save_with_unfrozen_weights, model)


def _save_with_unfrozen_weights(model: Any, save_directory: str, *args: object, **kwargs: object) -> None:
    """PEFT loads any weight of the base that it finds in an adapter's file."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    unsaved = {name: each.detach().cpu().contiguous() for name, each in unsaved_weights(model).items()}
    if kwargs.get("is_main_process", True):
        for name in adapters_of(model):
            if (file := folder_of_adapter(Path(save_directory), name) / "adapter_model.safetensors").is_file():
                save_file(load_file(file) | unsaved, file.with_suffix(".whole"), metadata={"format": "pt"})
                file.with_suffix(".whole").replace(file)


def _add_prompt_encoder(folder: Path, model: nn.Module) -> None:
    encoder = {name: each for name, each in model.named_parameters() if name.startswith("prompt_encoder.")}
    if len(encoder) > len(adapters_of(model)) and not sharding_of(model):
        save_file({name: each.detach().cpu().contiguous() for name, each in encoder.items()}, folder / PROMPT_ENCODER)


@contextmanager
def staged_checkpoint(trainer: Trainer, run_folder: Path) -> Iterator[None]:
    """Around Trainer's own saving of a checkpoint, which gets its name only when all ranks have written their part."""
    args, state, accelerator = trainer.args, trainer.state, trainer.accelerator
    staging, name = run_folder / _STAGING, f"checkpoint-{state.global_step}"
    if accelerator.is_local_main_process:
        shutil.rmtree(staging, ignore_errors=True)
    accelerator.wait_for_everyone()
    best = run_folder / f"checkpoint-{state.best_global_step}"
    if state.best_global_step and (best.name == name or best.exists()):
        state.best_model_checkpoint = str(best)
    try:
        with ExitStack() as stack:
            stack.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
            stack.enter_context(swap(trainer, compat.RUN_FOLDER, lambda trial=None: str(staging)))
            stack.enter_context(swap(trainer, compat.PUSH_CHECKPOINT, lambda folder: None))
            yield
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if args.should_save and (staging / name).exists():
        state.save_to_json(str(staging / name / "trainer_state.json"))
    # The machines may or may not share the folder, so the first one goes first.
    for is_turn in (accelerator.is_main_process, accelerator.is_local_main_process):
        accelerator.wait_for_everyone()
        if is_turn and (staging / name).exists():
            move_in(staging / name, run_folder / name, is_a_weight_file)
            shutil.rmtree(staging, ignore_errors=True)
    accelerator.wait_for_everyone()
    if args.push_to_hub:
        getattr(trainer, compat.PUSH_CHECKPOINT)(str(run_folder / name))
    if args.should_save:
        compat.rotate_checkpoints(str(run_folder), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)
