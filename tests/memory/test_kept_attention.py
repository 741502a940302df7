"""On long sequences, a checkpointed layer does not attend again in backward if there is room for its output."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lean_trainer.planning import policy

from ..helpers import arguments, assert_same, assert_step_matches, in_a_check, llama, make_rows, train, with_lora


class AttentionInBackward(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("_scaled_dot_product") and "backward" not in func.__name__:
            self.calls += torch._C._current_graph_task_id() != -1 and not in_a_check()
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def short_is_long(monkeypatch):
    monkeypatch.setattr(policy, "LONG_ENOUGH_TO_KEEP_ATTENTION", 1024)


def model(**options):
    return with_lora(llama(vocab_size=4096, max_position_embeddings=4096, **options))


@pytest.mark.parametrize(
    ("lengths", "lean", "is_kept"),
    [([1100], {}, True), ([1100, 40], {}, True), ([1100], {"offload": "disk"}, False)],
)
def test_the_output_is_kept_within_the_stock_peak(lengths, lean, is_kept):
    args = arguments(len(lengths), 1, checkpointing={})
    with AttentionInBackward() as seen:
        trainer = assert_step_matches(model(), make_rows(lengths), args=args, lean=lean, tolerance=1e-4)
    assert trainer.plan.counts.checkpointed_layers and (seen.calls == 0) == is_kept


def test_attention_with_dropout_draws_its_numbers_again(monkeypatch):
    def gradients():
        dropping = with_lora(
            llama(vocab_size=4096, max_position_embeddings=4096, attention_dropout=0.2), lora_dropout=0.2
        )
        return train(dropping, make_rows([1100]), args=arguments(1, 1, checkpointing={})).kept.gradients

    kept = gradients()
    monkeypatch.setattr(policy, "LONG_ENOUGH_TO_KEEP_ATTENTION", 1 << 20)
    assert_same(kept, gradients())
