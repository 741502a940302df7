"""The plan: which savings ran, in counts, and why the others did not."""

import functools
import html
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

from .config import LeanConfig

logger = logging.getLogger("lean_trainer")

# Sizes and places, which the table leaves out while they are off.
_DETAILS = ("stream_weights", "loss_chunk_tokens", "max_tokens_per_forward", "offload_dir", "embedding_learning_rate")
NO_EXPERTS = "the model has no stacked experts"  # which is not worth a row either


@dataclass(frozen=True)
class Decision:
    enabled: bool
    reason: str


class Plan(Mapping[str, Decision]):
    """A decision for each field of `LeanConfig`, and for checkpointing. It prints as a table.

    It stores nothing: `status` derives the rows from what has run so far.
    """

    def __init__(
        self, status: Callable[[], Mapping[str, Decision]], config: LeanConfig, added: Sequence[str] = ()
    ) -> None:
        self._status, self._config = status, config
        self._names = list(dict.fromkeys([*(each.name for each in fields(config)), "checkpointing", *added]))

    def __getitem__(self, name: str) -> Decision:
        if name not in self._names:
            raise KeyError(name)
        return self._status().get(name, Decision(False, "decided when training starts"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _rows(self) -> list[tuple[str, str, str]]:
        shown = [
            (name, each)
            for name, each in Plan(functools.cache(self._status), self._config, self._names).items()
            if each.enabled or (name not in _DETAILS and each.reason != NO_EXPERTS)
        ]
        return [(name, "on" if each.enabled else "off", each.reason) for name, each in shown]

    def __repr__(self) -> str:
        return "\n".join(["lean_trainer plan", *(f"  {name:<24}{state:<5}{why}" for name, state, why in self._rows())])

    def _repr_html_(self) -> str:
        return html_table([("lean_trainer plan", "", "why"), *self._rows()])


class Notices:
    """Warnings, each of which a run gives once."""

    def __init__(self) -> None:
        self.told: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.told:
            self.told.add(topic)
            warnings.warn(message, stacklevel=2)


def show(table: object) -> None:
    """Render in a notebook, and log anywhere else."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        sys.modules["IPython.display"].display(table)
    else:
        logger.warning("\n%s", table)  # the lowest level that shows by default


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    lines = [
        "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
