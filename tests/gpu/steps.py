"""Steps on a real card, judged against the untouched model in fp32."""

import copy
import gc

import torch
from transformers import Trainer

from lean_trainer import LeanTrainer

from ..helpers import arguments, collator_for, llama, make_trainer, reference

# Heads, widths and a vocabulary that take the kernels which a real model takes.
REAL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 32_000}
REAL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 8192}


def real_llama(**overrides):
    """With the library's own initial weights, as the zoo's noise would saturate so wide a model."""
    config = llama().config.__class__(**REAL | overrides)
    torch.manual_seed(0)
    return llama().__class__(config).train()


def half():
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def run(model, rows, dtype=torch.float32, shape=(2, 4), kind=LeanTrainer, lean=None, keeps_gradients=True, **options):
    """Two steps that change no weight, so that the second runs without the first's checks."""
    defaults = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "learning_rate": 0.0, "max_steps": 2}
    args = arguments(*shape, use_cpu=False, **defaults | options)
    extra = {"lean": lean} if lean else {}
    trainer = make_trainer(model, rows, kind, args, collator_for(model), **extra)
    if not keeps_gradients:
        trainer.remove_callback(trainer.kept)
    if dtype == torch.float16:
        trainer.accelerator.scaler._init_scale = 256.0
    trainer.train()
    return trainer


def peak_of(action):
    """The most bytes that were allocated during it, above those that were before."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = action()
    return result, torch.cuda.max_memory_allocated() - before


def error(got, expected):
    """Of all gradients together, relative to their norm."""
    gaps = [(got.get(name, each * 0).to(each) - each).norm() for name, each in expected.items()]
    return (torch.stack(gaps).norm() / torch.stack([each.norm() for each in expected.values()]).norm()).item()


def assert_rounds_like_trainer(model, rows, dtype, **options):
    """In half precision, our gradient is about as near to the one in fp32 as Trainer's is."""
    truth = reference(copy.deepcopy(model).float(), collator_for(model)(rows))[1]
    stock = run(copy.deepcopy(model), rows, dtype, (len(rows), 1), Trainer, max_steps=1)
    ours = run(model, rows, dtype, **options)
    assert error(ours.kept.gradients, truth) <= 2 * error(stock.kept.gradients, truth)
    return ours
