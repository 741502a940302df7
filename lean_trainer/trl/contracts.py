"""What the step may assume of each of TRL's trainers. Classes are known by name, so that trl need not be imported."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from transformers import Trainer
from transformers.generation import GenerationMode

from .. import compat
from ..core import Objective, Shape
from ..data.collators import collators_in, library_of
from ..data.label_check import NoSupervisedTokensError
from ..ops.tensors import RandomState
from ..planning.sequences import batch_shape
from ..saving import Saving
from ..step.contract import AroundSampling, Contract
from ..utils import system
from ..utils.distributed import is_first_rank
from ..utils.patch import swap
from . import data
from .data import is_default, limit_of
from .losses import SFTLoss, TrlHead, resume_token_count

_ROW_BY_ROW = GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH
_LOGITS_IN_A_TILE = 4096 * 32768
_PATIENCE = 4  # steps
_ALL_MASKED = "_lean_all_masked"  # set for as long as no completion of the run has ended
_TOLD = "_lean_told_of_masked_completions"
_GIVEN_MODEL = "_lean_given_model"


def begin_counting(trainer: Trainer) -> None:
    """A resumed run has work to lose, and so is only warned."""
    if not trainer.state.global_step and trainer.is_in_train:
        vars(trainer)[_ALL_MASKED] = True


def check_masked_completions(trainer: Trainer) -> None:
    """After a micro-batch has been prepared. TRL's ratio is that of all ranks, so they stop together."""
    own, mode, step = vars(trainer), trainer.lean.label_check, trainer.state.global_step + 1
    if not getattr(trainer.args, "mask_truncated_completions", False) or mode == "off":
        return
    clipped = compat.trl_metrics(trainer)["train"].get("completions/clipped_ratio")
    if clipped and clipped[-1] < 1:
        own.pop(_ALL_MASKED, None)
        return
    cause = (
        f"reached max_completion_length={trainer.args.max_completion_length} and was masked by "
        "mask_truncated_completions, so the gradient is 0. Raise max_completion_length, or set "
        "mask_truncated_completions=False."
    )
    if _ALL_MASKED in own and step >= min(_PATIENCE, trainer.state.max_steps) and mode == "error":
        raise NoSupervisedTokensError(f"Every completion up to step {step} {cause}")
    if clipped and _TOLD not in own and is_first_rank():
        own[_TOLD] = True
        warnings.warn(f"Every completion of step {step} {cause}", stacklevel=2)


class AnyTrlTrainer(Contract):
    """Also an experimental one, or a subclass of the user's."""

    @classmethod
    def covers(cls, kind: type) -> bool:
        return kind.__module__.startswith("trl.")

    def wants_offload(self) -> bool:
        return bool(getattr(self.trainer.args, "activation_offloading", False))

    def most_logits(self) -> float:
        """TRL's head works in tiles, which its kernel keeps small on a GPU."""
        if self.trainer.args.device.type in ("cuda", "xpu"):
            return 0
        return _LOGITS_IN_A_TILE

    def batches_continuously(self) -> bool:
        return bool(getattr(self.trainer.args, "use_transformers_continuous_batching", False))

    def why_weights_stay(self) -> str | None:
        if getattr(self.trainer.args, "use_vllm", False):
            return "use_vllm=True sends all of them to vLLM at each step"
        return None

    def reserved_share(self) -> float:
        """A sleeping engine takes its memory only while it generates, when training holds no activations."""
        config = self.trainer.args
        is_colocated = getattr(config, "use_vllm", False) and config.vllm_mode == "colocate"
        if not is_colocated or getattr(config, "vllm_enable_sleep_mode", False):
            return 0.0
        return config.vllm_gpu_memory_utilization

    def own_savings(self) -> list[Saving]:
        return [TrlHead(self.trainer.model)]

    @contextmanager
    def recording(self, undoers: list[Callable[[], object]]) -> Iterator[None]:
        attributes = vars(self.trainer)
        before = {name: attributes[name] for name in compat.TRL_STEP_STATE if name in attributes}
        lengths = {id(values): len(values) for values in self._logged()}
        try:
            yield
        finally:
            changed = {name: value for name, value in before.items() if attributes[name] is not value}
            undoers.append(partial(attributes.update, changed))
            for values in self._logged():
                undoers.append(partial(values.__delitem__, slice(lengths.get(id(values), 0), len(values))))

    def _logged(self) -> list[list[object]]:
        return [values for table in compat.trl_metrics(self.trainer).values() for values in table.values()]

    @contextmanager
    def constructing(self, args: Sequence[object], kwargs: dict[str, Any]) -> Iterator[None]:
        """TRL's own offload stays off, as ours takes its place."""
        config = data.config_among(args, kwargs)
        is_ours = getattr(config, "activation_offloading", False) and self.trainer.lean.offload != "off"
        with (
            swap(config, "activation_offloading", False) if is_ours else nullcontext(),
            swap(self.trainer, _GIVEN_MODEL, args[0] if args else kwargs.get("model")),
        ):
            yield

    def limit(self, config: object) -> int | None:
        """The `max_length` that holds. The trainer prepares its data before it has a model."""
        own = vars(self.trainer)
        return limit_of(config, own["model"] if "model" in own else own[_GIVEN_MODEL])

    def max_length(self) -> int | None:
        config = self.trainer.args
        if self.name != Contract.name and hasattr(config, "max_length"):
            return self.limit(config)
        return None

    def mend_collator(self) -> None:
        """Some of TRL's collators cut the sequences themselves."""
        collator, config = collators_in(self.trainer.data_collator)[-1], self.trainer.args
        is_own = library_of(collator) == "trl" and self.name != Contract.name and is_default(config)
        if is_own and getattr(collator, "max_length", None) is config.max_length:
            collator.max_length = self.limit(config)


def _is_named(kind: object, names: Sequence[str]) -> bool:
    return isinstance(kind, type) and kind.__name__ in names and kind.__module__.startswith("trl.trainer.")


def _has_its_own_methods(trainer: Trainer, kind: type) -> bool:
    """Whether the user has replaced none of the methods that this base of the trainer defines."""
    bases = type(trainer).__mro__
    users = [each for each in bases[: bases.index(kind)] if not each.__module__.startswith("lean_trainer.")]
    methods = {name for name, value in vars(kind).items() if callable(value) and not name.startswith("__")}
    return not any(methods & vars(user).keys() for user in (trainer, *users))


class LoggingLogits(AnyTrlTrainer):
    """They log the mean of all their logits, which is all that reads the padding. Here it counts the real tokens."""

    @classmethod
    def covers(cls, kind: type) -> bool:
        return kind.__name__ in ("ORPOTrainer", "CPOTrainer") and kind.__module__.startswith("trl.")

    def around_objective(self) -> AbstractContextManager[object]:
        trainer = self.trainer
        kind = next(filter(self.covers, type(trainer).__mro__))
        if not trainer.lean.unpad or trainer.is_encoder_decoder or not _has_its_own_methods(trainer, kind):
            return nullcontext()
        return swap(trainer, "concatenated_forward", partial(_with_mean_logits, trainer.concatenated_forward))


def _with_mean_logits(stock: Callable[..., Any], model: object, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    results = list(stock(model, batch))
    for place, side in enumerate(("chosen", "rejected"), 2):
        means, mask = results[place].detach().mean(-1), batch[f"{side}_attention_mask"]
        is_real = F.pad(mask, (0, means.shape[1] - mask.shape[1])).to(means.device) != 0
        results[place] = means.float().masked_fill(~is_real, 0).sum() / is_real.sum()
    return tuple(results)


class Supervised(AnyTrlTrainer):
    """`SFTLoss` stands in for its loss and its step."""

    name = "SFTTrainer"

    @classmethod
    def covers(cls, kind: object) -> bool:
        return _is_named(kind, [cls.name])

    def overrides(self, method: str) -> bool:
        return not all(map(self.covers, self.owners(method)))

    def objective(self) -> Objective:
        return SFTLoss(self.trainer)

    @contextmanager
    def constructing(self, args: Sequence[object], kwargs: dict[str, Any]) -> Iterator[None]:
        with super().constructing(args, kwargs), data.labelling_chats(self.trainer, args, kwargs):
            yield

    def prepare_dataset(self, stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        if len(args) != 6 or kwargs:
            return stock(*args, **kwargs)
        return data.prepare_supervised(self.trainer, stock, self.limit(args[2]), *args)

    def begin_training(self) -> None:
        resume_token_count(self.trainer)

    def around_pack(self) -> AbstractContextManager[object]:
        return self.trainer.maybe_activation_offload_context


class Scoring(AnyTrlTrainer):
    """`tests/trl/test_post_training.py` shows that their losses mask padding, and that their steps can be repeated."""

    names: Sequence[str] = ("DPOTrainer", "KTOTrainer", "RewardTrainer")

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.kind = next(filter(self.covers, type(trainer).__mro__))
        self.name = self.kind.__name__

    @classmethod
    def covers(cls, kind: object) -> bool:
        return _is_named(kind, cls.names)

    def prepare_dataset(self, stock: Callable[..., Any], *args: object, **kwargs: object) -> object:
        if len(args) != 4 or kwargs:
            return stock(*args, **kwargs)
        return data.prepare_preferences(self.trainer, stock, self.limit(args[2]), *args)

    def stock_shape(self, batch: Any) -> Shape | None:
        if not self.masks_padding():
            return None
        if "completion_ids" not in batch:
            return batch_shape(batch)
        rows, width = batch["completion_ids"].shape
        return Shape.of(rows, batch["prompt_ids"].shape[1] + width)

    def has_precomputed_reference(self) -> bool:
        return bool(getattr(self.trainer.args, "precompute_ref_log_probs", False))

    def is_declared(self) -> bool:
        return self.masks_padding()

    def masks_padding(self) -> bool:
        """Only while none of the trainer's methods is replaced."""
        if any(owner is not self.kind for method in compat.LOSS_METHODS for owner in self.owners(method)):
            return False
        return _has_its_own_methods(self.trainer, self.kind)


class Generating(Scoring):
    """They sample completions, and score them with the reference and reward models, when they prepare their inputs."""

    names = ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.generates = all(map(self.covers, self.owners("training_step")))  # a user's expects the prompts

    def begin_training(self) -> None:
        begin_counting(self.trainer)

    def batches_ahead(self, batches: Sequence[object]) -> Sequence[object]:
        if all(isinstance(each, Mapping) for each in batches):  # they have been generated already
            return batches
        return compat.trl_batches_ahead(self.trainer)[: len(batches)]

    def idle_rows(self, batch: Any) -> Tensor | None:
        """The loss is the advantage times a function of the logits, unless it has a term for the KL or the entropy."""
        if not self.masks_padding():
            return None
        trainer, advantages = self.trainer, batch.get("advantages")
        if advantages is None or advantages.ndim != 1 or trainer.aux_loss_enabled:
            return None
        if self.name == "GRPOTrainer" and (trainer.beta or getattr(trainer, compat.TRL_ENTROPY_BONUS, True)):
            return None
        return advantages == 0

    def generate(self, batch: object, around_sampling: AroundSampling) -> Any:
        if self.owners(compat.TRL_SAMPLING) != [self.kind]:
            return self.prepare(batch)
        sample = partial(self._sample, getattr(self.trainer, compat.TRL_SAMPLING), around_sampling)
        with swap(self.trainer, compat.TRL_SAMPLING, sample):
            return self.prepare(batch)

    def prepare(self, batch: object) -> Any:
        began = time.perf_counter()
        prepared = super().prepare(batch)
        if compat.TRL_STEP_SECONDS in vars(self.trainer):  # its log includes generation
            vars(self.trainer)[compat.TRL_STEP_SECONDS] += time.perf_counter() - began
        check_masked_completions(self.trainer)
        return prepared

    def _sample(
        self, stock: Callable[..., Any], around: AroundSampling, prompts: Sequence[Sequence[int]], *args: Any, **kw: Any
    ) -> object:
        """Running out of memory once may come from fragmentation. The user's rewards and tools are never repeated."""
        config, size = self.trainer.args, self.trainer.args.per_device_train_batch_size
        arrays = [np.array(prompt, np.int64) for prompt in prompts]
        groups = [arrays[start : start + size] for start in range(0, len(arrays), size)]
        randomness = RandomState(config.device)
        try:
            with around(groups, self._stop_tokens()):
                return stock(prompts, *args, **kw)
        except (RuntimeError, MemoryError) as error:
            if config.world_size > 1 or not system.is_out_of_memory(error):
                raise
        randomness.restore()
        system.release(config.device)
        with around(groups, self._stop_tokens()):
            return stock(prompts, *args, **kw)

    def _stop_tokens(self) -> list[int]:
        """None are given unless each row is sampled by itself, a token at a time, from one call of the model."""
        config = getattr(self.trainer, "generation_config", None)
        if config is None or config.eos_token_id is None or self.batches_continuously():
            return []
        for each in (config, self.trainer.model.generation_config):  # the model's fills in what the trainer's lacks
            is_row_by_row = each.get_generation_mode() in _ROW_BY_ROW and each.guidance_scale in (None, 1)
            if not is_row_by_row or each.prefill_chunk_size:
                return []
        return np.atleast_1d(config.eos_token_id).tolist()
