"""The host store's ordering, against a fake stream and against a real one. See "The four waits"."""

import gc
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from lean_trainer.core import MemoryPolicy
from lean_trainer.memory.activations import Offloader
from lean_trainer.memory.layer_scope import Layers, LayerScope
from lean_trainer.memory.store import LEDGER, Store, Streams

from ..helpers import assert_same, collate, gradients, llama, make_rows, reference
from .fake_streams import FakeStreams


class SlowStreams(Streams):
    """Real streams, with one of the two held back before every copy."""

    def __init__(self, slow):
        super().__init__(torch.device("cuda", 0))
        self.slow, self.pending, self.faults = slow, [], []

    def wait_for_compute(self):
        with self.side if self.slow == "copy" else torch.accelerator.current_stream():
            torch.cuda._sleep(20_000_000)
        super().wait_for_compute()

    def run(self, event):
        torch.cuda.synchronize()


@pytest.fixture(params=["fake", *(pytest.param(slow, marks=pytest.mark.gpu) for slow in ("copy", "compute"))])
def streams(request):
    return FakeStreams() if request.param == "fake" else SlowStreams(request.param)


def store_for(streams, limit=1 << 30, on_fallback=pytest.fail):
    gc.collect()
    store = Store(LEDGER.held + limit, "offload", streams and (lambda device: streams), on_fallback, pytest.fail)
    store.held_before = LEDGER.held
    return store


@contextmanager
def offloading(model, offloader):
    scope = LayerScope(Layers(model))
    scope.offloader = offloader
    try:
        with scope.following(MemoryPolicy(tuple(range(5)), offload=True)):
            yield
    finally:
        offloader.store.settle()


def assert_step(store, device="cpu", forwards=1):
    model = llama(num_hidden_layers=5).to(device)
    batch = {key: value.to(device) for key, value in collate(make_rows()).items()}
    expected = reference(model, batch)[1]
    offloader = Offloader(store)
    with offloading(model, offloader):
        (sum(model(**batch).loss for _ in range(forwards)) / forwards).backward()
    assert_same(gradients(model), expected)
    assert offloader.bytes_moved == forwards * 4 * batch["input_ids"].numel() * 32 * 4  # all but the last layer
    assert LEDGER.held == store.held_before and not store._leaving


def assert_clean_after_an_exception(streams):
    store, model = store_for(streams), llama(num_hidden_layers=5).to(streams.device)
    batch = {key: value.to(streams.device) for key, value in collate(make_rows()).items()}
    model.model.layers[2].mlp.up_proj.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError), offloading(model, Offloader(store)):
        model(**batch).loss.backward()
    torch.ones(1, device=streams.device, requires_grad=True).sum().backward()  # autograd drops the failed tasks here
    gc.collect()
    streams.run(float("inf"))
    assert LEDGER.held == store.held_before and not streams.faults


@pytest.mark.parametrize("forwards", [1, 2])
def test_gradients_match(streams, forwards):
    assert_step(store_for(streams), streams.device, forwards)
    assert not streams.pending and not streams.faults


def test_an_exception_leaves_nothing_held(streams):
    assert_clean_after_an_exception(streams)


@pytest.mark.parametrize("wait", ["put", "release_sources", "prefetch", "get", "__del__"])
def test_removing_any_one_wait_is_caught(wait):
    with pytest.raises(AssertionError):
        if wait == "__del__":
            assert_clean_after_an_exception(FakeStreams(wait))
        else:
            assert_step(store_for(FakeStreams(wait)))


def test_copies_overlap_with_the_next_layer():
    streams = FakeStreams()
    assert_step(store_for(streams))
    assert " ".join(streams.log) == "out out wait out wait out wait wait back back wait back wait back wait wait"


@pytest.mark.parametrize(
    "view", [lambda x: x.mT, lambda x: x[1:, ::2], lambda x: x[:1].expand(9, -1), lambda x: x.bfloat16()[:, 3:]]
)
def test_dtype_and_strides_come_back(streams, view):
    x = view(torch.randn(40, 60, device=streams.device, requires_grad=True))
    offloader = Offloader(store_for(streams))
    with offloader.hooks([x]):
        y = x.sin()
    for _ in range(2):  # as with retain_graph
        back = y.grad_fn._saved_self
        assert torch.equal(back, x) and (back.dtype, back.stride(), back.device) == (x.dtype, x.stride(), x.device)
    assert offloader.bytes_moved > 0


def test_the_synchronous_reference():
    assert_step(store_for(None))


def test_pinning_that_fails_on_the_third_call_warns_once_and_matches():
    streams, told = FakeStreams(pins=2), []
    assert_step(store_for(streams, on_fallback=told.append))
    assert len(told) == 1 and streams.log.count("out") == 2


def test_it_spills_to_disk_before_the_host_is_full():
    streams = FakeStreams()
    assert_step(store_for(streams, 2 << 15))
    assert streams.log.count("out") == 2


def test_weights_and_activations_share_one_ledger():
    streams = FakeStreams()
    weights, activations = store_for(streams, 2 << 15), store_for(streams, 2 << 15)
    assert weights.pinned_home(torch.ones(1 << 13), streams.device, reserved=1 + (1 << 15)) is None
    home = weights.pinned_home(torch.ones(1 << 13), streams.device)
    activations.held_before += home.tensor.nbytes
    assert_step(activations)
    assert streams.log.count("out") == 1


def test_freed_pinned_blocks_count_until_they_are_given_back(monkeypatch):
    monkeypatch.setattr(LEDGER, "cached", Counter())
    store = store_for(streams := FakeStreams(), 7 << 15)
    for size in (1 << 15, 2 << 15, 4 << 15, 2 << 15, 4 << 15):  # each is freed at once
        store.pinned(size, streams.device)
    assert "emptied" not in streams.log
    store.pinned(1 << 14, streams.device)
    assert streams.log == ["emptied"]
