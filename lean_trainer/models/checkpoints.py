"""Trainer's checkpoints and saved models, written so that they are whole, appear at once and hold no secret."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from ..utils import compat
from ..utils.distributed import sharding_of
from ..utils.model import without_peft
from ..utils.patch import swap
from ..utils.replacing import move_in, replacing
from .companions import is_a_weight_file, write_chat_template
from .note import Note, adapters_of, folder_of_adapter, note_base_in
from .resume import PROMPT_ENCODER
from .source import provenance_of

_STAGING = "_partial_checkpoint"  # Trainer does not upload what begins with an underscore
_SECRET_NAME = re.compile(r"token|.*(hub|auth)_token")


def checkpoint_to_resume(args: TrainingArguments) -> str | None:
    """The one that the arguments name. `True` asks for the last one, and starts afresh if there is none yet."""
    given = args.resume_from_checkpoint
    if str(given).lower() == "true":
        return get_last_checkpoint(args.output_dir) if Path(args.output_dir).is_dir() else None
    return None if not given or str(given).lower() == "false" else str(given)


class _Secret(str):
    """A token, which is None wherever it is pickled, as in `training_args.bin`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def hide_tokens(args: object) -> None:
    """In the arguments' attributes, and in any dict among them, such as TRL's `model_init_kwargs`."""
    settings: Any = args if isinstance(args, dict) else vars(args)
    for name, value in settings.items():
        if type(value) is str and _SECRET_NAME.fullmatch(str(name)):
            settings[name] = _Secret(value)
        elif isinstance(value, dict):
            hide_tokens(value)


def save_model(trainer: Trainer, folder: Path, stock: Callable[[str], None], proof: Note) -> None:
    """On the rank that writes. `stock` is Trainer's own way to save the model to a folder."""
    model, base = trainer.model, without_peft(trainer.model)
    with replacing(folder, is_a_weight_file) as new:
        if (folder / "README.md").is_file():  # which PEFT adds to
            shutil.copy(folder / "README.md", new)
        keep_unfrozen_weights(model, will_be_sharded=False)  # a callback may have unfrozen some
        stock(str(new))
        note_base_in(new, model, proof)
        _add_prompt_encoder(new, model)
        if isinstance(base, PreTrainedModel) and (template := provenance_of(base).chat_template):
            write_chat_template(new, template)


def unsaved_weights(model: nn.Module) -> dict[str, Tensor]:
    """The weights that train beside an adapter, and that PEFT does not save."""
    adapters = list(adapters_of(model))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    suspects = [name for name in trained if adapters and not set(name.split(".")) & set(adapters)]
    if not suspects or not hasattr(model, "get_base_model") or sharding_of(model):
        return {}
    from peft import get_peft_model_state_dict

    tensors = [each for name in adapters for each in get_peft_model_state_dict(model, adapter_name=name).values()]
    saved = {tensor.data_ptr() for tensor in tensors}
    return {name: trained[name] for name in suspects if trained[name].data_ptr() not in saved}


def keep_unfrozen_weights(model: nn.Module, will_be_sharded: bool) -> None:
    """From now on, the model's `save_pretrained` also saves the weights that were unfrozen beside its adapter."""
    if "save_pretrained" in vars(model) or not (names := list(unsaved_weights(model))):
        return
    if will_be_sharded:
        raise ValueError(describe_unsaved(names))
    vars(model)["save_pretrained"] = partial(_save_with_unfrozen_weights, model)


def describe_unsaved(names: list[str]) -> str:
    return (
        f"{len(names):,} weights outside the adapter train, such as {names[0]}, but checkpoints hold only the adapter "
        "and would leave them out. Name their modules in the adapter's modules_to_save, in place of unfreezing them."
    )


def _save_with_unfrozen_weights(model: Any, save_directory: str, *args: object, **kwargs: object) -> None:
    """PEFT loads any weight of the base that it finds in an adapter's file."""
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    unsaved = {name: each.detach().cpu().contiguous() for name, each in unsaved_weights(model).items()}
    for name in adapters_of(model) if kwargs.get("is_main_process", True) else ():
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
        rotate_checkpoints(str(run_folder), args.save_total_limit, state.best_model_checkpoint, use_mtime=True)
