"""What is on, and why."""

import html
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

from .config import LeanConfig

logger = logging.getLogger("lean_trainer")

# Sizes and places, which the table leaves out while they are off.
_DETAILS = ("loss_chunk_tokens", "max_tokens_per_forward", "offload_dir", "embedding_learning_rate")


@dataclass(frozen=True)
class Decision:
    enabled: bool
    reason: str


class Plan(Mapping[str, Decision]):
    """A decision for each field of `LeanConfig`. It prints as a table, and follows what happens during the run."""

    def __init__(self) -> None:
        self._decisions = {each.name: Decision(False, "decided when training starts") for each in fields(LeanConfig)}
        self.restart()

    def restart(self) -> None:
        """Another training run begins, which shows the plan and its warnings afresh."""
        self._told: set[str] = set()
        self.is_shown = False

    def __getitem__(self, name: str) -> Decision:
        return self._decisions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._decisions)

    def __len__(self) -> int:
        return len(self._decisions)

    def on(self, name: str, reason: str) -> None:
        self._decisions[name] = Decision(True, reason)

    def off(self, name: str, reason: str) -> None:
        self._decisions[name] = Decision(False, reason)

    def fall_back(self, name: str, reason: str) -> None:
        """Turn a saving off during the run, with one warning."""
        self.off(name, reason)
        self.warn_once(name, f"{name} fell back to the stock way: {reason}. The result is the same.")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warnings.warn(message, stacklevel=2)

    def show_once(self, silent: bool) -> None:
        silent, self.is_shown = silent or self.is_shown, True
        if silent:
            return
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            sys.modules["IPython.display"].display(self)
        else:
            logger.warning("\n%s", self)  # the lowest level that shows by default

    def _rows(self) -> list[tuple[str, str, str]]:
        shown = [(name, each) for name, each in self.items() if each.enabled or name not in _DETAILS]
        return [(name, "on" if each.enabled else "off", each.reason) for name, each in shown]

    def __repr__(self) -> str:
        return "\n".join(["lean_trainer plan", *(f"  {name:<24}{state:<5}{why}" for name, state, why in self._rows())])

    def _repr_html_(self) -> str:
        return html_table([("lean_trainer plan", "", "why"), *self._rows()])


def html_table(rows: list[tuple[str, ...]]) -> str:
    """The first row is the heading."""
    lines = [
        "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
