"""A copy stream on the CPU that is as unkind as the ordering rules allow.

A copy runs only when compute is made to wait for it. One that has not waited for compute runs too early. Memory
that is freed with a copy still pending is reused at once: the reader gets poison, or the writer corrupts a stranger.
"""

import sys

import torch
from torch.multiprocessing.reductions import StorageWeakRef

POISON = 0xFF  # NaN in every float format


class FakeStreams:
    """`ignored` names the caller whose wait is removed, and `pins` is how many times pinning succeeds."""

    def __init__(self, ignored=None, pins=None):
        self.device, self.ignored, self.pins = torch.device("cpu"), ignored, pins
        self.pending, self.copies, self.log, self.faults = [], 0, [], []
        self.buffers, self.caught_up = [], False

    def pinned(self, size):
        if len(self.buffers) == self.pins:
            raise RuntimeError("out of pinned memory")
        self.buffers.append(_weak(buffer := self.empty(size)))
        return buffer

    def empty_pinned_cache(self):
        self.log.append("emptied")

    def empty(self, size):
        self.caught_up = False
        return torch.full((size,), POISON, dtype=torch.uint8)

    def wait_for_compute(self):
        self.caught_up = sys._getframe(1).f_code.co_name != self.ignored

    def copy(self, destination, source):
        self.log.append("out" if _weak(destination) in self.buffers else "back")
        pinned = [each for each in (destination, source) if _weak(each) in self.buffers]  # torch reuses none meanwhile
        spans = [slice(each.storage_offset(), each.storage_offset() + len(each)) for each in (destination, source)]
        self.pending.append((_weak(destination), _weak(source), spans, self.caught_up, pinned))
        self.caught_up, self.copies = False, self.copies + 1
        return self.copies

    def make_compute_wait(self, event):
        if sys._getframe(1).f_code.co_name == self.ignored:
            return
        self.log.append("wait")
        self.run(event)

    def make_host_wait(self, event):
        if sys._getframe(1).f_code.co_name == self.ignored:
            return
        self.run(event)

    def run(self, event):
        while self.pending and self.copies - len(self.pending) < event:
            destination, source, spans, in_order, _ = self.pending.pop(0)
            destination, source = _strong(destination), _strong(source)
            if destination is None:
                self.faults.append("wrote to freed memory")
            elif source is not None and in_order:
                destination[spans[0]].copy_(source[spans[1]])


def _weak(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def _strong(reference):
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    return None if storage is None else torch.empty(0, dtype=torch.uint8).set_(storage)
