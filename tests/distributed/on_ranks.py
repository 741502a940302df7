"""Helpers for the tests that every rank runs. Each rank works out one process's result by itself, and compares."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from lean_trainer import LeanTrainer

from ..helpers import assert_same, collate, gradients
from .ranks import fresh_arguments, whole


def joined():
    """Before anything that only one rank does."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def saved(model, folder):
    joined()
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return folder


def trainer_on(mode, folder, model, rows, kind=LeanTrainer, lean=None, **options):
    """One step over the rows, by default in two micro-batches for each of two ranks."""
    options = {"max_steps": 1, "learning_rate": 1.0, "per_device_train_batch_size": len(rows) // 4} | options
    extra = {} if lean is None else {"lean": lean}
    return kind(model, fresh_arguments(mode, folder / "run", **options), collate, rows, **extra)


def trained(model):
    named = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    return {name.replace("._checkpoint_wrapped_module", ""): whole(each) for name, each in named}


def update_of(trainer, resume=None):
    before = trained(trainer.model)
    trainer.train(resume)
    return {name: each - before[name] for name, each in trained(trainer.model).items()}


def update_of_one_process(model, rows):
    """AdamW's first step at a rate and an epsilon of 1, from the untouched model's gradient."""
    model.train()(**collate(rows), use_cache=False).loss.backward()
    return {name: -each / (each.abs() + 1) for name, each in gradients(model).items()}


def assert_step_matches(trainer, untouched, tolerance=1e-4):
    assert_same(update_of(trainer), update_of_one_process(untouched, list(trainer.train_dataset)), tolerance)
    return trainer


class SecondStep(TrainerCallback, TorchDispatchMode):
    """The bytes that a step after the checks gathers or scatters, and those that it saves for backward.

    `sent_floats` are those of the weights and the gradients, without token ids and counts.
    """

    def __init__(self, trainer):
        TorchDispatchMode.__init__(self)
        self.sent, self.sent_floats, self.storages = 0, 0, {}
        self.saving = torch.autograd.graph.saved_tensors_hooks(self.note, lambda tensor: tensor)
        trainer.add_callback(self)
        trainer.train()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = list(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(args)))
            self.sent += sum(each.nbytes for each in tensors)
            self.sent_floats += sum(each.nbytes for each in tensors if each.dtype == torch.float32)
        return func(*args, **(kwargs or {}))

    def note(self, tensor):
        is_weight = any(isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base))
        if not is_weight and type(tensor) is torch.Tensor:
            self.storages[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    @property
    def saved(self):
        return sum(self.storages.values())

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            self.__enter__()
            self.saving.__enter__()

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            self.saving.__exit__(None, None, None)
            self.__exit__(None, None, None)
