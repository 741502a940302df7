import warnings

import datasets
import pytest
import torch
from transformers import AutoTokenizer, Trainer

from lean_trainer import LabelCheckCallback, LeanTrainer, NoSupervisedTokensError

from ..helpers import arguments, assert_same, collate, llama, make_rows, make_trainer, train, weights
from ..runner.test_count import masked


@pytest.fixture(params=[LeanTrainer, Trainer])
def checked(request):
    """Trains with the check: LeanTrainer's own, or the callback on a stock Trainer."""

    def run(rows, model=None, **kwargs):
        callbacks = [LabelCheckCallback()] if request.param is Trainer else []
        return train(model or llama(), rows, request.param, callbacks=callbacks, **kwargs)

    return run


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # it pads with EOS


def mask_all(rows):
    batch = collate(rows)
    return batch | {"labels": torch.full_like(batch["labels"], -100)}


FIRST_ONLY = [row | {"labels": [9] + [-100] * (len(row["labels"]) - 1)} for row in make_rows()]


@pytest.mark.parametrize(
    ("rows", "collator", "cause"),
    [
        (masked(make_rows(), range(8)), collate, "labels are all -100"),
        (make_rows(), mask_all, "the collator masks them"),
        (FIRST_ONLY, collate, "Only position 0"),
        (masked(make_rows([12] * 8), range(8)), collate, "exactly 12 tokens long: truncation"),
    ],
)
def test_nothing_to_learn_is_an_error_before_the_first_step(checked, rows, collator, cause):
    model = llama()
    before = weights(model)
    with pytest.raises(NoSupervisedTokensError, match=f"(?s)none of the 8 rows.*{cause}.*Row 0"):
        checked(rows, model, collator=collator)
    assert_same(weights(model), before, 0)


def test_the_row_is_decoded(tokenizer):
    ids = tokenizer("Summarise the report").input_ids
    with pytest.raises(ValueError, match=r"masked text in brackets\): \[Summarise the report\]"):
        train(llama(), [{"input_ids": ids, "labels": [-100] * len(ids)}], processing_class=tokenizer)


def test_warn_and_off():
    rows = masked(make_rows(), range(8))
    with pytest.warns(UserWarning, match="None of the 8 rows"):
        assert train(llama(), rows, lean={"label_check": "warn"}).state.global_step == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert not train(llama(), rows, lean={"label_check": "off"}).plan["label_check"].enabled


class Once(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("wrap", [list, Once])
def test_a_masked_head_of_the_dataset_trains(checked, wrap):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = checked(wrap(masked(make_rows([6] * 1000), range(150))), args=arguments(100, 2))
    assert trainer.state.global_step == 1 and not any("rows checked" in str(each.message) for each in caught)


@pytest.mark.parametrize("wrap", [list, Once])
def test_ninety_percent_masked_is_refused_with_the_count(checked, wrap):
    with pytest.raises(NoSupervisedTokensError, match=r"180 of the 200 rows checked \(90%\)"):
        checked(wrap(masked(make_rows([6] * 200), range(180))))


@pytest.mark.parametrize("empty", [0, 20])
def test_a_stream_that_can_be_read_once_loses_no_row(checked, empty):
    rows, seen = masked(make_rows([6] * 32), range(empty)), []

    def collator(batch):
        seen.extend(batch)
        return collate(batch)

    models = llama(), llama()
    checked(Once(rows), models[0], collator=collator, args=arguments(4, 8))
    train(models[1], rows, Trainer, arguments(4, 8))
    assert seen == rows
    assert_same(weights(models[0]), weights(models[1]))


def test_a_masked_stream_is_an_error(checked):
    with pytest.raises(NoSupervisedTokensError, match="none of the 40 rows"):
        checked(Once(masked(make_rows([6] * 40), range(40))))


def test_a_stream_with_persistent_workers_goes_round_again():
    stream = datasets.Dataset.from_list(make_rows([6] * 4)).to_iterable_dataset()
    args = arguments(2, 1, max_steps=4, dataloader_num_workers=1, dataloader_persistent_workers=True)
    assert train(llama(), stream, args=args).state.global_step == 4


def test_a_step_without_labels_is_noticed(checked):
    with pytest.warns(UserWarning, match="Step 2 has no supervised tokens"):
        checked(masked(make_rows(), {2, 3}), args=arguments(2, 1, max_steps=2))


def test_a_long_masked_head_of_a_stream_is_no_fault(checked):
    stream = Once(masked(make_rows([6] * 800), range(600)))
    with pytest.warns(UserWarning, match="Step 1 has no supervised tokens"):
        assert checked(stream, args=arguments(100, 1)).state.global_step == 1


def test_a_sound_stream_is_not_read_ahead(checked):
    def left(run):
        stream = Once(make_rows([6] * 100))
        run(stream)
        return len(list(stream))

    assert left(checked) == left(lambda stream: train(llama(), stream, Trainer))


def test_a_million_rows_are_sampled_all_over_and_sparingly():
    class Million(torch.utils.data.Dataset):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            read.append(index)
            return {"input_ids": [9, 10], "labels": [9, 10]}

    read = []
    make_trainer(llama(), Million()).train()
    assert len(read) < 600 and max(read) > 900_000


def test_a_collators_own_generator_is_left_alone():
    class Noisy:
        def __init__(self):
            self.generator = torch.Generator().manual_seed(0)

        def __call__(self, rows):
            torch.rand(1, generator=self.generator)
            return collate(rows)

    ours, stock = Noisy(), Noisy()
    train(llama(), collator=ours)
    train(llama(), kind=Trainer, collator=stock)
    assert torch.equal(ours.generator.get_state(), stock.generator.get_state())
