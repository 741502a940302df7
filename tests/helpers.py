"""Tiny models, rows and trainers, and the comparison of every gradient with the untouched model's."""

import copy
import os
import subprocess
import sys
import tempfile
import weakref
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

from lean_trainer import LeanTrainer
from lean_trainer.compat import checkpointing_flag
from lean_trainer.memory.layer_scope import Layers
from lean_trainer.modules.parts import find_backbone

from .zoo import FIRST_TOKEN, VOCAB, tiny_model

ROOT = Path(__file__).parent.parent
CHECKPOINTING = checkpointing_flag(TrainingArguments)
LENGTHS = (23, 7, 14, 31, 5, 18, 9, 12)


def llama(**overrides):
    return tiny_model("llama", **{"num_hidden_layers": 2, **overrides})


def pretrained(model, **options):
    """The model as a user gets it: saved, and then loaded by `from_pretrained` with its defaults."""
    folder = tempfile.mkdtemp(dir=".")
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def with_lora(model, **options):
    """`lora_B` starts non-zero, or `lora_A` would get no gradient."""
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))
    return wake_adapters(model)


def wake_adapters(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding" in name:
                parameter.normal_(0, 0.1, generator=torch.Generator(parameter.device).manual_seed(len(name)))
    return model


def make_rows(lengths=LENGTHS, seed=0):
    """Each row masks a prompt, and some a tail. The last is labelled throughout."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for index, length in enumerate(lengths):
        ids = torch.randint(FIRST_TOKEN, VOCAB - 16, (length,), generator=generator)
        labels = ids.clone()
        if index < len(lengths) - 1:
            labels[: max(1, length // 3)] = -100
        if index % 3 == 0 and length > 6:
            labels[-2:] = -100
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return rows


def shared_rows():
    """Two prompts, shuffled: nested prefixes, a duplicate, a prefix of another, and labels that differ where shared."""
    first, second = list(range(10, 22)), list(range(40, 49))
    sequences = [
        first + [30, 31, 32],
        second + [33, 34],
        first + [30, 31, 35, 36, 37],
        [70, 71, 72, 73, 74],
        first + [30, 31, 32],
        second + [38, 39, 60, 61],
        first[:9],
        first[:5] + [62, 63, 64, 65],
    ]
    masked = [12, 9, 3, 1, 7, 9, 2, 5]
    return [{"input_ids": ids, "labels": [-100] * n + ids[n:]} for ids, n in zip(sequences, masked, strict=True)]


def distinct(rows):
    return len({tuple(row["input_ids"][: at + 1]) for row in rows for at in range(len(row["input_ids"]))})


def collate(rows, pad=0, side="right"):
    def column(values, filler):
        return pad_sequence([torch.as_tensor(value) for value in values], True, filler, side)

    return {
        "input_ids": column([row["input_ids"] for row in rows], pad),
        "attention_mask": column([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
    }


def collator_for(model):
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return partial(collate, pad=pad or 0)


def arguments(batch=2, accumulation=4, kind=TrainingArguments, checkpointing=None, **overrides):
    """Plain SGD with no clipping, so that an error of scale shows in the weights."""
    defaults = {
        "output_dir": "out",
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": "none",
        "use_cpu": True,
        "dataloader_pin_memory": False,
    }
    if checkpointing is not None:
        defaults |= {CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": checkpointing or None}
    return kind(**defaults | overrides)


def gradients(model):
    return {name: p.grad.detach().clone() for name, p in model.named_parameters() if p.grad is not None}


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


class KeepGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = gradients(model)


def make_trainer(model, rows=None, kind=LeanTrainer, args=None, collator=collate, **kwargs):
    keeper = KeepGradients()
    trainer = kind(
        model=model,
        args=args or arguments(),
        train_dataset=make_rows() if rows is None else rows,
        data_collator=collator,
        callbacks=[keeper, *kwargs.pop("callbacks", [])],
        **kwargs,
    )
    trainer.kept = keeper
    return trainer


def train(*args, **kwargs):
    trainer = make_trainer(*args, **kwargs)
    trainer.train()
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def reference(model, batch):
    """The untouched model's own loss and gradients on the whole global batch as one batch."""
    model = copy.deepcopy(model).train()
    if hasattr(model, "config"):
        model.config.use_cache = False
    device = next(model.parameters()).device
    loss = model(**{key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()})["loss"]
    loss.backward()
    return loss.item(), gradients(model)


def assert_same(got, expected, tolerance=1e-5):
    """Every tensor, relative to its own norm. One that is all but zero is held to the others' rounding."""
    assert expected and any(tensor.any() for tensor in expected.values())
    floor = 0.01 * max(tensor.double().norm() for tensor in expected.values())
    for name in got.keys() | expected.keys():
        ours = got[name] if name in got else torch.zeros_like(expected[name])
        theirs = expected[name] if name in expected else torch.zeros_like(ours)
        error = (ours.double() - theirs.double()).norm() / max(theirs.double().norm(), floor)
        assert error <= tolerance, f"{name} is off by {error:.2e}"


def assert_step_matches(model, rows=None, collator=collate, tolerance=1e-5, **kwargs):
    """One optimizer step of LeanTrainer over all the rows. Returns the trainer."""
    rows = make_rows() if rows is None else rows
    loss, expected = reference(model, collator(rows))
    trainer = train(model, rows, collator=collator, **kwargs)
    assert_same(trainer.kept.gradients, expected, tolerance)
    assert abs(losses(trainer)[0] - loss) <= max(tolerance, 1e-5) * abs(loss)
    return trainer


class Allocations(TorchDispatchMode):
    """The peak of the bytes in tensors made inside it, and the most rows that a tensor of a given width had."""

    def __init__(self):
        super().__init__()
        self.live, self.held, self.peak, self.rows = set(), 0, 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view:
            return result
        inputs = {id(x.untyped_storage()) for x in (*args, *(kwargs or {}).values()) if _is_real(x)}
        for tensor in filter(_is_real, result if isinstance(result, tuple | list) else [result]):
            storage = tensor.untyped_storage()
            if id(storage) not in inputs and id(storage) not in self.live:
                self.live.add(id(storage))
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False
                if tensor.ndim > 1 and tensor.is_floating_point():
                    width = tensor.shape[-1]
                    self.rows[width] = max(self.rows.get(width, 0), tensor.shape[:-1].numel())
                self.peak = max(self.peak, self.held)
        return result

    def _free(self, key, size):
        self.live.remove(key)
        self.held -= size


def _is_real(x):
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta and x.layout == torch.strided


def in_a_check():
    """Whether the caller runs inside a probe, an audit or the measurement of the cost."""
    frame, checks = sys._getframe(), (".backbone", ".audit", ".unpadding", "models.note", ".cost")
    while frame and not frame.f_globals.get("__name__", "").endswith(checks):
        frame = frame.f_back
    return frame is not None


@contextmanager
def positions(model):
    """How many positions each call of the model's first layer computes, apart from checks and recomputes."""
    seen, layer = [], Layers(find_backbone(model) or model).all[0]

    def note(module, args, kwargs):
        if not in_a_check() and torch._C._current_graph_task_id() == -1:
            seen.append((*args, *kwargs.values())[0].shape[:2].numel())

    with layer.register_forward_pre_hook(note, with_kwargs=True):
        yield seen


class ForgetEarlierSteps(TrainerCallback):
    """Leaves only the last step's counts in the list that `positions` gives."""

    def __init__(self, seen):
        self.seen = seen

    def on_step_begin(self, *args, **kwargs):
        self.seen.clear()


def moved(trainer):
    return trainer.plan.counts.offloaded_bytes


@contextmanager
def training_forwards(model):
    """The `input_ids` of each forward pass that is followed by a backward, so without the probes."""
    seen = []

    def note(module, args, kwargs, output):
        if torch.is_tensor(loss := output.get("loss")) and loss.requires_grad and not in_a_check():
            seen.append(kwargs["input_ids"])

    with model.register_forward_hook(note, with_kwargs=True):
        yield seen


def run_python(*args, timeout=600, **environment):
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT)]).lstrip(os.pathsep)}
        | environment
    )
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=environment, text=True, capture_output=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
