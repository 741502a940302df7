"""Data beyond a limit is refused by name, and below the limits the work is linear and the result the same."""

import gc
import json
import os
import random
from pathlib import Path

import psutil
import pytest

from lean_trainer import tokenize_chat, tokenize_dataset
from lean_trainer.data import tokenize, tokens, turns, workers

from .test_chat import CALL, TEMPLATES, says
from .test_dataset import smol  # noqa: F401

GOOD = json.dumps({"prompt": "Well?", "completion": "Yes"})
ANSWERS = {
    "half of an emoji": '"\\ud83d"',
    "nested more than 100 deep": "[" * 10_000 + "]" * 10_000,
    "are nested more than 100": "[" * 200 + "]" * 200,
    "thousands of digits": "7" * 5000,
    "16,000,000 characters": '"' + "a" * 17_000_000 + '"',
}


@pytest.mark.parametrize("cause", ANSWERS)
def test_a_row_beyond_a_limit_is_named(cause, smol):  # noqa: F811
    lines = [GOOD, GOOD.replace('"Yes"', ANSWERS[cause]), GOOD]
    Path("rows.jsonl").write_text("\n".join(lines))
    Path("rows.json").write_text("[" + ",\n".join(lines) + "]")
    for name in ("rows.jsonl", "rows.json"):
        with pytest.raises(ValueError, match=f"line 2.*{cause}|{cause}.*line 2"):
            tokenize_dataset(name, smol)
    with pytest.warns(UserWarning, match=cause):
        assert len(tokenize_dataset("rows.jsonl", smol, skip_bad_rows=True)) == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "[" * 10_000}, "nested"),
        ({"prompt": "Well?", "completion": b"\xff"}, "not UTF-8"),
        (
            {"messages": [says("user", "a"), says("assistant", "b")] * 25_000},
            "50,000 messages, and the limit is 10,000",
        ),
    ],
    ids=["brackets", "bytes", "turns"],
)
def test_so_is_a_row_in_memory(row, cause, smol):  # noqa: F811
    with pytest.raises(ValueError, match=f"row 0: .*{cause}"):
        tokenize_dataset([row], smol)


def conversation(count, seed=0, steps=(0,)):
    draw, messages = random.Random(seed), []
    while len(messages) < count:
        messages.append(says("user", f"Question {len(messages)}: " + "word " * draw.randint(0, 30) + "?"))
        for _ in range(draw.choice(steps)):
            thought = {"reasoning_content": f"Thought {len(messages)}."} if draw.random() < 0.3 else {}
            messages += [says("assistant", "", tool_calls=[CALL], **thought), says("tool", f"Result {len(messages)}")]
        messages.append(says("assistant", f"Answer {len(messages)}."))
    return messages


def work_of(label, tokenizer, monkeypatch):
    """The messages that are rendered, the characters that are encoded, and the longest text among those."""
    rendered, encoded, kind = [], [], type(tokenizer)
    render, encode = kind.apply_chat_template, kind.__call__
    with monkeypatch.context() as patch:
        patch.setattr(kind, "apply_chat_template", lambda s, m, **k: rendered.append(len(m)) or render(s, m, **k))
        patch.setattr(kind, "__call__", lambda s, text, **k: encoded.append(len(text)) or encode(s, text, **k))
        label()
    return sum(rendered), sum(encoded), max(encoded)


@pytest.mark.parametrize(
    "label",
    [
        lambda count, tokenizer: tokenize_dataset([conversation(count)], tokenizer),
        lambda count, tokenizer: tokenize_chat(conversation(count), tokenizer),
        lambda count, tokenizer: tokenize_dataset(
            [conversation(1, steps=[count // 2])], tokenizer, chat_template=TEMPLATES["qwen3"]
        ),
    ],
    ids=["a chat", "tokenize_chat", "an agent"],
)
def test_ten_times_the_turns_take_ten_times_the_work(label, smol, monkeypatch):  # noqa: F811
    short, long = (work_of(lambda count=count: label(count, smol), smol, monkeypatch) for count in (80, 800))
    assert long[0] < 13 * short[0] and long[1] < 13 * short[1]


NUMBERED = "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
COUNTED = "{{ messages | length }}" + NUMBERED.replace("{{ loop.index }} ", "")


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "deepseekv3", "mistral_v3", "numbered", "counted"])
@pytest.mark.filterwarnings("ignore:.*which is not one token")
def test_a_long_conversation_gives_the_tokens_of_rendering_each_turn_whole(name, smol, monkeypatch):  # noqa: F811
    template = {"numbered": NUMBERED, "counted": COUNTED}.get(name) or TEMPLATES[name]
    rows = [conversation(60, seed, [0, 1, 7] if name in ("qwen3", "gptoss", "glm4moe") else [0]) for seed in range(2)]
    quick = tokenize_dataset(rows, smol, chat_template=template).to_list()
    monkeypatch.setattr(turns, "_SHORT", 10**6)
    monkeypatch.setattr(tokens, "_WORTH_KEEPING", 10**9)
    assert quick == tokenize_dataset(rows, smol, chat_template=template).to_list()


@pytest.mark.parametrize("unit", ["Some words, and more.\n\n", "秘鲁位于南美洲。", "a"])
def test_a_long_text_is_encoded_in_parts_and_learnt_whole(unit, smol, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tokens, "_PART", 1000)
    Path("book.txt").write_text(text := unit * (20_000 // len(unit)))
    for source in ("book.txt", [text]):
        assert work_of(lambda source=source: tokenize_dataset(source, smol), smol, monkeypatch)[2] < 2100
        data = tokenize_dataset(source, smol)
        ids = data[0]["input_ids"][:1] + [token for row in data for token in row["labels"][1:]]
        assert smol.decode(ids) == text + smol.eos_token
        assert " " not in unit or ids[:-1] == smol(text)["input_ids"]


@pytest.mark.parametrize("is_nested", [False, True])
def test_workers_and_a_mapped_result_give_the_same_rows(is_nested, smol, monkeypatch):  # noqa: F811
    rows = [conversation(2, seed) for seed in range(60)] + [conversation(4)] * is_nested
    Path("rows.json").write_text(json.dumps(rows))
    expected = tokenize_dataset(rows, smol, chat_template=TEMPLATES["qwen3"]).to_list()
    monkeypatch.setattr("lean_trainer.data.files._BLOCK", 100)
    monkeypatch.setattr(tokenize, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(tokenize, "_HELD_IN_MEMORY", 1000)
    monkeypatch.setattr(workers, "count_workers", lambda: 2)
    data = tokenize_dataset("rows.json", smol, chat_template=TEMPLATES["qwen3"])
    assert data.to_list() == expected and isinstance(data[0]["input_ids"][0], list) == is_nested
    address = data.data.column(0).chunk(0).buffers()[-1].address
    ranges = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if "deleted" in line
    ]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


def test_workers_are_other_processes_and_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(workers, "count_workers", lambda: 2)
    items = iter(range(1000))
    results = workers.map_in_order(lambda item: (item, os.getpid()), items)
    numbers, processes = zip(*(next(results) for _ in range(20)), strict=True)
    results.close()
    assert numbers == tuple(range(20)) and processes[-1] != os.getpid() and next(items) < 30


def test_a_worker_does_not_copy_the_memory_that_it_shares(monkeypatch):
    def own_bytes(_):
        gc.collect()
        return psutil.Process().memory_full_info().uss

    monkeypatch.setattr(workers, "count_workers", lambda: 2)
    assert list(workers.map_in_order(own_bytes, range(5)))[-1] < 32 << 20
