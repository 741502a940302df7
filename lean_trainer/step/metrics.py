"""The two fields that training logs gain."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..utils.system import peak_bytes


class Meter:
    def __init__(self) -> None:
        self.tokens = self.logged_tokens = 0.0
        self.start = self.logged_at = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            pause = time.perf_counter() - began
            self.start, self.logged_at = self.start + pause, self.logged_at + pause

    def fields(self, device: torch.device, whole_run: bool) -> dict[str, float]:
        """The rate is that since the last log, or that of the whole run."""
        now = time.perf_counter()
        tokens, since = (self.tokens, self.start) if whole_run else (self.tokens - self.logged_tokens, self.logged_at)
        self.logged_tokens, self.logged_at = self.tokens, now
        fields = {"peak_memory_mib": round(peak_bytes(device) / 2**20, 1)}
        if self.tokens:  # a loss without labels per token has none to count
            fields["supervised_tokens_per_second"] = round(tokens / (now - since), 2)
        return fields
