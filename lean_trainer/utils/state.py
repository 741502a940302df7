"""Remembering random state and the contents of containers, so that a check leaves no trace."""

import random
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_CONTAINERS = (dict, list, set, deque)
_HOST = torch.device("cpu")
_LONGEST_COPIED = 10_000  # a longer container holds data rather than state, and only its growth is undone


class RandomState:
    """The state of Python's, NumPy's and torch's generators, on the host and on one device."""

    def __init__(self, device: torch.device = _HOST) -> None:
        self.device = device
        self.python, self.numpy = random.getstate(), np.random.get_state()
        self.torch = self._read()

    def _read(self) -> list[torch.Tensor]:
        if self.device.type in ("cpu", "meta"):
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)]

    def torch_has_moved(self) -> bool:
        return not all(map(torch.equal, self.torch, self._read()))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch[0])
        if len(self.torch) > 1:
            torch.get_device_module(self.device).set_rng_state(self.torch[1], self.device)


@contextmanager
def borrowed_randomness(device: torch.device = _HOST) -> Iterator[None]:
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


class Snapshot:
    """The contents of dicts, lists, sets and deques, which `restore` puts back into the same containers."""

    def __init__(self) -> None:
        # Flat lists, because a model has tens of thousands of these, and as many pairs would wake the collector.
        self.containers: list[Any] = []
        self.contents: list[Any] = []
        self.empty: list[Any] = []
        self.lengths: list[tuple[list[Any], int]] = []

    def add(self, container: Any, depth: int, skip: Collection[int] = ()) -> "Snapshot":
        """Remember a container, and those inside it down to `depth`, except the ones whose ids are in `skip`."""
        if len(container) > _LONGEST_COPIED:
            self.lengths += [(container, len(container))] if isinstance(container, list) else []
            return self
        is_mapping = isinstance(container, dict)
        self.containers.append(container)
        self.contents.append(dict(container) if is_mapping else list(container))
        for value in (container.values() if is_mapping else container) if depth else ():
            if isinstance(value, _CONTAINERS) and id(value) not in skip:
                if value:
                    self.add(value, depth - 1, skip)
                else:
                    self.empty.append(value)
        return self

    def restore(self) -> None:
        for container in filter(None, self.empty):
            container.clear()
        for container, contents in zip(self.containers, self.contents, strict=True):
            if isinstance(container, dict):
                for key in container.keys() - contents:
                    del container[key]
                for key in contents:
                    if key not in container or container[key] is not contents[key]:
                        container[key] = contents[key]
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(contents)
        for container, length in self.lengths:
            del container[length:]
