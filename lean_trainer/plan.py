"""The plan: which savings ran, in counts, and why the others did not."""

import html
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from .config import LeanConfig

logger = logging.getLogger("lean_trainer")

# From the largest saving to the smallest, as they usually are. The other rows follow.
_ORDER = (
    *("share_prefixes", "regroup", "unpad", "fused_loss", "stream_weights", "checkpointing", "offload", "tile_mlp"),
    *("fused_experts", "fused_lora", "fused_layers"),
)


class Idle(str):
    """A reason why a row is off that asks nothing of the user. The table lists such rows in one line."""


@dataclass(frozen=True)
class Decision:
    enabled: bool
    reason: str


@dataclass(slots=True)
class Counts:
    """What has run in training, on this rank. They are written for the plan alone, and no decision reads one."""

    runs: int = 0  # times that the savings were put into effect

    stock_positions: int = 0  # that Trainer would compute
    real_positions: int = 0  # those without the padding
    computed_positions: int = 0
    shared_positions: int = 0  # not computed, since another sequence begins alike
    prefills_saved: int = 0  # positions of repeated prompts that generation left out

    packs: int = 0
    packed: int = 0  # of those, how many lay end to end
    grouped: int = 0  # and how many held several sequences, padded to one length
    pack_limits: set[int] = field(default_factory=set)
    unpadded_calls: int = 0
    watched_calls: int = 0  # that kept their padding, to watch the objective
    positions_before_unpadding: int = 0
    positions_after_unpadding: int = 0

    loss_calls: int = 0
    logit_rows: int = 0
    loss_chunks: set[int] = field(default_factory=set)
    head_calls: int = 0  # of the chunked head that TRL puts on the model
    head_targets: int = 0
    head_positions: int = 0

    # The ids of the modules that ran fused.
    lora_layers: set[int] = field(default_factory=set)
    norms: set[int] = field(default_factory=set)
    mlps: set[int] = field(default_factory=set)
    rotary_embeddings: set[int] = field(default_factory=set)
    experts: set[int] = field(default_factory=set)

    checkpointed_layers: set[int] = field(default_factory=set)
    tiles: set[int] = field(default_factory=set)  # the tokens in a slice
    offloaded_bytes: int = 0
    streamed_bytes: int = 0

    # Phrases for the plan's text.
    attention: set[str] = field(default_factory=set)
    mixers: set[str] = field(default_factory=set)
    why_not_shared: set[str] = field(default_factory=set)
    why_padded: set[str] = field(default_factory=set)
    why_left_to_peft: set[str] = field(default_factory=set)

    def add(self, other: "Counts") -> None:
        for name in self.__slots__:
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, mine | theirs if isinstance(mine, set) else mine + theirs)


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
