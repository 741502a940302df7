"""The plan: which savings ran, in counts, and why the others did not."""

import html
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple

from .config import LeanConfig
from .saving import Counts, Decision, Idle

logger = logging.getLogger("lean_trainer")

# From the largest saving to the smallest, as they usually are. The other rows follow.
_ORDER = (
    *("share_prefixes", "regroup", "unpad", "fused_loss", "offload_optimizer", "stream_weights", "checkpointing"),
    *("offload", "tile_mlp", "fused_experts", "fused_lora", "fused_layers"),
)


class Status(NamedTuple):
    rows: Mapping[str, Decision]
    counts: Counts


class Plan(Mapping[str, Decision]):
    """A decision for each field of `LeanConfig`, and for checkpointing. It prints as a table.

    It stores nothing: `status` derives the rows from what has run so far.
    """

    def __init__(self, status: Callable[[], Status], config: LeanConfig, added: Sequence[str] = ()) -> None:
        self._status = status
        self._names = list(dict.fromkeys([*(each.name for each in fields(config)), "checkpointing", *added]))

    @property
    def counts(self) -> Counts:
        """The numbers behind the rows."""
        return self._status().counts

    def __getitem__(self, name: str) -> Decision:
        if name not in self._names:
            raise KeyError(name)
        return self._status().rows.get(name, _UNDECIDED)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _table(self) -> tuple[str, list[tuple[str, str, str]]]:
        """The heading, and then the rows that are on, those that are off, and one for all that do not apply."""
        status = self._status()
        rows = {name: status.rows.get(name, _UNDECIDED) for name in (*_ORDER, *self._names)}
        off = {name: row.reason for name, row in rows.items() if not row.enabled}
        table = [(name, "on", row.reason) for name, row in rows.items() if row.enabled]
        table += [(name, "off", why) for name, why in off.items() if not isinstance(why, Idle)]
        if idle := [name for name, why in off.items() if isinstance(why, Idle)]:
            table.append(("not needed", "", ", ".join(idle)))
        return f"lean_trainer plan{_saved(status.counts)}", table

    def __repr__(self) -> str:
        heading, table = self._table()
        return "\n".join([heading, *(f"  {name:<24}{state:<5}{why}" for name, state, why in table)])

    def _repr_html_(self) -> str:
        heading, table = self._table()
        return f"<p>{html.escape(heading)}</p>{html_table([('', '', 'why'), *table])}"


_UNDECIDED = Decision(False, "decided when training starts")


def _saved(counts: Counts) -> str:
    if not counts.stock_positions:
        return ""
    share = counts.computed_positions / counts.stock_positions
    text = f": {counts.computed_positions:,} positions computed, {share:.0%} of Trainer's {counts.stock_positions:,}"
    if counts.logit_rows:
        text += f", with logits for {counts.logit_rows:,}"
    return text


def listed(phrases: Collection[str]) -> str:
    return " or ".join(sorted(phrases))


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
