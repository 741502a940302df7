import os
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager, nullcontext

import psutil
import pytest
import torch
from transformers import TrainerCallback

from lean_trainer import offloaded_checkpointing
from lean_trainer.memory import files as disk
from lean_trainer.memory.layer_scope import Layers
from lean_trainer.utils import system

from ..helpers import (
    ROOT,
    Allocations,
    arguments,
    assert_same,
    assert_step_matches,
    collate,
    gradients,
    llama,
    make_rows,
    make_trainer,
    moved,
    reference,
    train,
    with_lora,
)
from ..zoo import tiny_model

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def open_files(folder):
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return [link for link in links if os.path.exists(link) and os.readlink(link).startswith(str(folder))]


@pytest.mark.parametrize("when", ["before", "after", "arguments"])
def test_frozen_embeddings_with_checkpointing_enabled_at_any_time(when):
    model = llama()
    if when == "before":
        model.gradient_checkpointing_enable()
    model = with_lora(model)
    if when == "after":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    args = arguments(checkpointing={} if when == "arguments" else None)
    trainer = assert_step_matches(model, args=args, lean={"offload": "disk"})
    assert moved(trainer) > 0 and ("use_reentrant" in trainer.plan["offload"].reason) == (when == "after")


def test_every_n_layers_is_obeyed():
    args = arguments(checkpointing={"every_n_layers": 2})
    trainer = assert_step_matches(llama(num_hidden_layers=4), args=args, lean={"offload": "disk"})
    assert len(trainer.plan.counts.checkpointed_layers) == 2
    assert moved(trainer) == 2 * trainer.plan.counts.computed_positions * 32 * 4


def test_layers_that_share_state():
    model = tiny_model("gemma3n_text", num_kv_shared_layers=2)
    assert moved(assert_step_matches(model, args=arguments(checkpointing={}), lean={"offload": "disk"}, tolerance=1e-4))


def test_auto_moves_only_what_is_worth_moving_unless_stock_offload_is_asked_for():
    assert "too small" in train(llama(), args=arguments(checkpointing={})).plan["offload"].reason
    assert moved(assert_step_matches(llama(), args=arguments(checkpointing={"offload": True}))) > 0
    wide = llama(hidden_size=1024, max_position_embeddings=1024)
    assert moved(train(wide, make_rows([520]), args=arguments(checkpointing={}))) >= 2 << 20


def test_dropout_draws_the_same_with_offload_on_and_off():
    def run(offload):
        model = with_lora(llama(attention_dropout=0.5), lora_dropout=0.5)
        trainer = train(
            model, args=arguments(checkpointing=None if offload is None else {}), lean={"offload": offload or "off"}
        )
        return trainer.kept.gradients, torch.get_rng_state()

    plain = run(None)
    for offload in ("off", "disk"):
        got, state = run(offload)
        assert_same(got, plain[0])
        assert torch.equal(state, plain[1])


def hand_written_step(model, context, length=200):
    with Allocations() as made, context:
        model(**collate(make_rows([length] * 2))).loss.backward()
    return made.peak


@pytest.mark.parametrize(
    ("device", "offload"),
    [("cpu", "disk"), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("host", "disk"))],
)
def test_a_hand_written_loop_matches_and_leaves_the_model_alone(device, offload):
    model = with_lora(llama(use_cache=True)).to(device)
    batch = {key: value.to(device) for key, value in collate(make_rows()).items()}
    expected = reference(model, batch)[1]
    with offloaded_checkpointing(model, offload=offload):
        loss = model(**batch).loss
    loss.backward()  # even after the context
    assert_same(gradients(model), expected)
    assert not Layers(model).enabled()


def test_activation_memory_stays_level_with_depth():
    def growth(context):
        shallow, deep = (with_lora(llama(num_hidden_layers=n), r=1, target_modules=["q_proj"]) for n in (8, 16))
        return hand_written_step(deep, context(deep)) - hand_written_step(shallow, context(shallow))

    boundary = 400 * 32 * 4
    assert growth(lambda model: offloaded_checkpointing(model, offload="disk")) < 2.5 * boundary  # writes in flight
    assert growth(lambda model: offloaded_checkpointing(model, offload="off")) >= 8 * boundary


def test_a_model_that_cannot_checkpoint_warns_and_runs():
    model = tiny_model("openai-gpt")
    with pytest.warns(UserWarning, match="cannot checkpoint"):
        hand_written_step(model, offloaded_checkpointing(model))
    assert gradients(model)
    with pytest.raises(ValueError, match="offload is 'ram'"), offloaded_checkpointing(model, offload="ram"):
        pass


@contextmanager
def full_disk():
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.falls_back
@linux_only
@pytest.mark.parametrize("trouble", ["full", "read-only", "in RAM"])
def test_a_useless_disk_gives_one_warning_and_the_right_gradient(trouble, capsys, monkeypatch):
    model = llama(num_hidden_layers=4)
    expected = reference(model, collate(make_rows()))[1]
    folder = {"full": ".", "read-only": "/proc", "in RAM": "/dev/shm"}[trouble]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        trainer = make_trainer(model, args=arguments(checkpointing={}), lean={"offload": "disk", "offload_dir": folder})
        with full_disk() if trouble == "full" else nullcontext(), capsys.disabled():
            trainer.log = lambda *args: None
            monkeypatch.setattr("lean_trainer.trainer.show", lambda plan: None)
            trainer.train()
    assert_same(trainer.kept.gradients, expected)
    assert sum("offload_dir" in str(each.message) for each in caught) == 1
    assert not trainer.plan["offload"].enabled and folder in trainer.plan["offload"].reason


def test_the_write_queue_is_bounded(tmp_path):
    store, gate = disk.Files(tmp_path, pytest.fail), threading.Event()
    store.submit(gate.wait)
    parcels = []
    writer = threading.Thread(
        target=lambda: [parcels.append(store.put(torch.ones(9, dtype=torch.uint8))) for _ in range(5)]
    )
    writer.start()
    writer.join(0.3)
    waiting = len(parcels)
    gate.set()
    writer.join()
    store.settle()
    assert waiting <= 2 and all(parcel.unwritten is None and parcel.get().sum() == 9 for parcel in parcels)


@linux_only
@pytest.mark.slow
def test_a_killed_process_leaves_no_files(tmp_path):
    script = (
        "import torch, time; from lean_trainer.memory.files import Files;"
        f"store = Files({str(tmp_path)!r}, print); parcel = store.put(torch.ones(999, dtype=torch.uint8));"
        "store.settle(); print('written', flush=True); time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert "written\n" in iter(process.stdout.readline, "")
        links = [os.readlink(f"/proc/{process.pid}/fd/{name}") for name in os.listdir(f"/proc/{process.pid}/fd")]
        process.send_signal(signal.SIGKILL)
    assert any(link.startswith(str(tmp_path)) for link in links) and not os.listdir(tmp_path)


@linux_only
def test_a_long_run_holds_nothing_between_steps(tmp_path):
    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            held.append((made.held, len(open_files(tmp_path / "offload")), threading.active_count()))

    held, rows = [], make_rows([20 + index * 37 % 50 for index in range(100)])
    args = arguments(1, 1, max_steps=100, checkpointing={}, eval_strategy="steps", eval_steps=25, logging_steps=100)
    lean = {"offload": "disk", "offload_dir": tmp_path / "offload"}
    trainer = make_trainer(llama(), rows, args=args, lean=lean, eval_dataset=rows[:2], callbacks=[Watch()])
    with Allocations() as made:
        trainer.train()
    sizes, files, threads = zip(*held, strict=True)
    assert moved(trainer) and not any(files) and max(threads) <= threads[0]
    assert max(sizes[50:]) <= max(sizes[:50]) + 1024


@linux_only
def test_the_heap_is_trimmed_once_it_has_grown():
    watch = system.HeapWatch(ceiling=0)
    blocks = [torch.ones(25_000) for _ in range(2000)]  # too small for mappings of their own
    kept = blocks[::20]
    del blocks
    watch.floor -= 200 << 20  # whatever free heap earlier tests have left
    before = psutil.Process().memory_info().rss
    watch()
    assert before - psutil.Process().memory_info().rss > 100 << 20 and kept
