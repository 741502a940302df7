"""`tokenize_dataset`: every usual format gives the plain form's tokens, and all that is left out is named."""

import json
import re
import warnings

import datasets
import pytest
from transformers import AutoTokenizer

from lean_trainer import tokenize_chat, tokenize_dataset
from lean_trainer.data.collators import flatten

from .test_chat import PLAIN, TEMPLATES, TOOLS, says, turns


@pytest.fixture(scope="session")
def smol():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def learnt(row, tokenizer):
    parts = (
        turns(tokenizer, each["input_ids"], [label != -100 for label in each["labels"]]) for each in flatten([row])
    )
    return [turn for part in parts for turn in part]


def warnings_of(*args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = tokenize_dataset(*args, **kwargs)
    return data, "\n".join(str(each.message) for each in caught if each.category is UserWarning)


SYSTEM, (ASK, ANSWER, AGAIN, LAST) = "Be brief.", (each["content"] for each in PLAIN)
CHAT = [says("system", SYSTEM), *PLAIN]
SHAREGPT = [{"from": role, "value": each["content"]} for role, each in zip(["human", "gpt"] * 2, PLAIN, strict=True)]
AS_PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
PAIR = [says("user", f"{ASK}\n\nmore"), says("assistant", ANSWER)]
FORMATS = {
    "messages": ({"messages": CHAT}, CHAT),
    "a bare list": (CHAT, CHAT),
    "messages in a cell": ({"Messages": json.dumps(CHAT)}, CHAT),
    "content parts": ({"messages": AS_PARTS}, CHAT),
    "sharegpt": ({"conversations": SHAREGPT, "system": SYSTEM}, CHAT),
    "openai's developer": ({"messages": [says("developer", SYSTEM), *PLAIN]}, CHAT),
    "prompt and completion": ({"prompt": PAIR[0]["content"], "completion": ANSWER}, PAIR),
    "both as messages": ({"prompt": PAIR[:1], "completion": PAIR[1:]}, PAIR),
    "alpaca": ({"instruction": ASK, "input": "more", "output": ANSWER}, PAIR),
    "dolly": ({"instruction": ASK, "context": "more", "response": ANSWER}, PAIR),
    "alpaca's history": (
        {"system": SYSTEM, "history": [[ASK, ANSWER]], "instruction": AGAIN, "input": "", "output": LAST},
        CHAT,
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_templates_own_tokens(name, smol):
    row, messages = FORMATS[name]
    data, warned = warnings_of([row], smol)
    assert data[0]["input_ids"] == smol.apply_chat_template(messages)["input_ids"] and not warned
    assert learnt(data[0], smol) == [each["content"] + "<|im_end|>" for each in messages if each["role"] == "assistant"]


def calling(arguments, **more):
    call = {"type": "function", "function": {"name": "multiply", "arguments": arguments}}
    return [PLAIN[0], {"role": "assistant", "tool_calls": [call], **more}, says("tool", "6"), PLAIN[1]]


QWEN = {"chat_template": TEMPLATES["qwen3"]}


def test_tool_calls_in_openais_and_sharegpts_forms(smol):
    plain = calling({"factor": 3}, content="")
    sharegpt = [
        SHAREGPT[0],
        {"from": "function_call", "value": json.dumps(plain[1]["tool_calls"][0]["function"])},
        {"from": "observation", "value": "6"},
        SHAREGPT[1],
    ]
    rows = [
        {"messages": plain, "tools": TOOLS},
        {"messages": calling('{"factor": 3}'), "tools": TOOLS},
        {"messages": calling('{"factor": 3}', content=None), "tools": json.dumps(TOOLS)},
        {"conversations": sharegpt, "tools": json.dumps([TOOLS[0]["function"]])},
    ]
    first, *others = tokenize_dataset(rows, smol, **QWEN)
    assert all(other == first for other in others)
    assert '"arguments": {"factor": 3}}' in learnt(first, smol)[0]
    assert '"description": "SECRET"' in smol.decode(flatten([first])[0]["input_ids"])


def test_a_call_does_not_learn_the_keys_of_other_rows(smol):
    rows = [{"messages": calling(each, content="")} for each in ({"factor": 3}, {"city": "Lyon"})]
    data = tokenize_dataset(datasets.Dataset.from_list(rows), smol, **QWEN)
    assert data.to_list() == tokenize_dataset(rows, smol, **QWEN).to_list() and "null" not in learnt(data[0], smol)[0]


@pytest.mark.parametrize("tokenize", [tokenize_chat, lambda chat, tokenizer: tokenize_dataset([chat], tokenizer)[0]])
def test_weights_calls_without_tools_and_images(tokenize, smol):
    assert learnt(tokenize([PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN[2:]], smol), smol) == [f"{LAST}<|im_end|>"]
    with pytest.raises(ValueError, match="template of HuggingFaceTB/SmolLM2-135M-Instruct would leave out the tool"):
        tokenize(calling({"factor": 3}), smol)
    with pytest.raises(ValueError, match="Message 0 holds an image"):
        tokenize([says("user", [{"type": "image"}, {"type": "text", "text": ASK}]), PLAIN[1]], smol)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": ASK, "completion": ANSWER, "label": False}, "row 1: its `label` is false"),
        ({"prompt": ASK, "completion": " "}, "row 1: it has no answer"),
        ({"messages": PLAIN[:1]}, "row 1: it has no answer"),
        ({"messages": [PLAIN[0], says("assistant", "")]}, "row 1: its last answer is empty"),
        ({"title": "\x1b[2J"}, "row 1: its columns are ['title']"),
        ({"prompt": "long " * 99, "completion": ANSWER}, "row 1: its prompt alone fills max_length=90"),
        (7, "row 1: it is a int"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_with_the_cause(row, cause, smol):
    data, warned = warnings_of([{"messages": PLAIN}, row], smol, max_length=90, skip_bad_rows=True)
    assert len(data) == 1 and cause in warned and "\x1b" not in warned
    with pytest.raises(ValueError, match="No row of the data can be used"):
        tokenize_dataset([row], smol, max_length=90, skip_bad_rows=True)
    if "label" not in cause:  # that row is left out as the data asks
        with pytest.raises(ValueError, match=f"(?s){re.escape(cause)}.*skip_bad_rows"):
            tokenize_dataset([{"messages": PLAIN}, row], smol, max_length=90)


def test_unused_columns_and_cut_answers_are_named(smol):
    data, warned = warnings_of([{"messages": PLAIN, "prompt": ASK, "source": "web"}], smol, max_length=44)
    assert "not used: `prompt`, `source`" in warned and "max_length=44 cuts 1 row of the data (row 0)" in warned
    assert data[0]["input_ids"] == smol.apply_chat_template(PLAIN)["input_ids"][:44]


@pytest.mark.parametrize(
    ("source", "error", "text"),
    [
        ([{"messages": PLAIN, "images": ["a.png"]}], ValueError, "column `images` holds an image.*row 0"),
        ([{"prompt": ASK, "chosen": ANSWER, "rejected": LAST}], ValueError, "LeanDPOTrainer"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": ASK}])), TypeError, "Pass one split"),
        ("absent.jsonl", FileNotFoundError, "absent.jsonl is not a file"),
    ],
)
def test_data_of_another_kind_is_refused(source, error, text, smol):
    with pytest.raises(error, match=text):
        tokenize_dataset(source, smol)


def test_a_base_model_learns_a_completion_right_after_its_prompt():
    tokenizer = AutoTokenizer.from_pretrained("distilgpt2")
    (row,) = tokenize_dataset([{"prompt": "The sky is", "completion": " blue."}], tokenizer)
    assert tokenizer.decode(row["input_ids"]) == "The sky is blue.<|endoftext|>"
    assert learnt(row, tokenizer) == [" blue.<|endoftext|>"]
    with pytest.raises(ValueError, match="distilgpt2 has none"):
        tokenize_dataset([PLAIN], tokenizer)
