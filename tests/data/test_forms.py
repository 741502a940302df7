"""Every part of a row is accounted for: it is read, or is metadata, or is named in an error."""

import copy
import json
import re
from decimal import Decimal

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lean_trainer import LeanSFTTrainer, tokenize_chat, tokenize_dataset
from lean_trainer.data.collators import flatten

from ..trl.test_sft import sft
from .test_chat import PLAIN, TEMPLATES, says
from .test_dataset import QWEN, learnt, smol, warnings_of  # noqa: F401

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
CITIES, RESULTS = [{"city": "Lima"}, {"city": "Oslo"}], [{"sky": "grey"}, {"sky": "blue"}]
ASK, WHY, LOOK, DONE, SYSTEM = "Weather?", "I need data.", "Let me look.", "Grey and blue.", "Be brief."
CALLS = [{"name": "weather", "arguments": city} for city in CITIES]
TOLD = list(map(json.dumps, RESULTS))
OURS = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        says("system", SYSTEM),
        says("user", ASK),
        says("assistant", LOOK, reasoning_content=WHY, tool_calls=[{"function": call} for call in CALLS]),
        *(says("tool", text) for text in TOLD),
        says("assistant", DONE),
    ],
}
OPENAI_CALLS = [{"name": "weather", "arguments": json.dumps(city)} for city in CITIES]
ANTHROPIC_CALLS = [{"type": "tool_use", "id": "t", "name": "weather", "input": city} for city in CITIES]
BEDROCK_CALLS = [{"toolUse": {"toolUseId": "t", "name": "weather", "input": city}} for city in CITIES]
GEMINI_CALLS = [{"functionCall": {"name": "weather", "args": city}, "thoughtSignature": "x"} for city in CITIES]
FORMS = {
    "openai": {
        "tools": OURS["tools"],
        "messages": [
            says("developer", SYSTEM),
            says("user", [{"type": "text", "text": ASK}], name="ann"),
            says(
                "assistant",
                LOOK,
                reasoning=WHY,
                refusal=None,
                annotations=[],
                tool_calls=[{"id": "t", "type": "function", "function": call} for call in OPENAI_CALLS],
            ),
            *(says("tool", text, tool_call_id="t") for text in TOLD),
            says("assistant", DONE, weight=1),
        ],
    },
    "openai's responses": {
        "tools": [{"type": "function", **FUNCTION}],
        "messages": [
            says("system", SYSTEM),
            says("user", [{"type": "input_text", "text": ASK}]),
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": WHY}]},
            says("assistant", [{"type": "output_text", "text": LOOK}], type="message", status="completed"),
            *({"type": "function_call", "call_id": "t", **call} for call in OPENAI_CALLS),
            *({"type": "function_call_output", "call_id": "t", "output": text} for text in TOLD),
            says("assistant", DONE),
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}],
        "messages": [
            says("user", ASK),
            says(
                "assistant",
                [
                    {"type": "thinking", "thinking": WHY, "signature": "x"},
                    {"type": "text", "text": LOOK},
                    *ANTHROPIC_CALLS,
                ],
            ),
            says("user", [{"type": "tool_result", "tool_use_id": "t", "content": text} for text in TOLD]),
            says("assistant", [{"type": "text", "text": DONE}]),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": ASK}]},
            {"role": "model", "parts": [{"text": WHY, "thought": True}, {"text": LOOK}, *GEMINI_CALLS]},
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": r}} for r in RESULTS]},
            {"role": "model", "parts": [{"text": DONE}]},
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": SYSTEM}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "weather", "description": "Look it up.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            says("user", [{"text": ASK}]),
            says("assistant", [{"reasoningContent": {"reasoningText": {"text": WHY}}}, {"text": LOOK}, *BEDROCK_CALLS]),
            says("user", [{"toolResult": {"toolUseId": "t", "content": [{"json": each}]}} for each in RESULTS]),
            says("assistant", [{"text": DONE}]),
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OURS["tools"]),
        "messages": [
            *OURS["messages"][:2],
            says("assistant", f"<think>\n{WHY}\n</think>\n\n{LOOK}"),
            *(says("tool_call", json.dumps(call)) for call in CALLS),
            *(says("tool_response", text) for text in TOLD),
            says("assistant", DONE, loss=True),
        ],
    },
}


@pytest.mark.filterwarnings("ignore:These columns")
@pytest.mark.parametrize("name", FORMS)
def test_each_providers_form_gives_the_tokens_of_transformers_own(name, smol):  # noqa: F811
    (expected,) = tokenize_dataset([OURS], smol, **QWEN)
    assert smol.decode(expected["input_ids"]) == smol.apply_chat_template(
        OURS["messages"], tools=OURS["tools"], tokenize=False, **QWEN
    )
    assert tokenize_dataset([FORMS[name]], smol, **QWEN)[0] == expected


def test_tokenize_chat_reads_them_too(smol):  # noqa: F811
    expected = tokenize_chat(OURS["messages"][1:], smol, **QWEN)
    assert all(tokenize_chat(FORMS[name]["messages"], smol, **QWEN) == expected for name in ("anthropic", "bedrock"))


def dicts_in(value):
    """The messages, parts and calls of a row, but not its free JSON."""
    free = ("arguments", "input", "args", "response", "json", "cache_control")
    if isinstance(value, dict):
        yield value
        value = [each for key, each in value.items() if key not in free]
    if isinstance(value, list):
        for each in value:
            yield from dicts_in(each)


@pytest.mark.filterwarnings("ignore:These columns")
def test_an_unknown_key_role_or_part_is_in_the_tokens_or_in_an_error(smol):  # noqa: F811
    text = "Zebras graze at dawn."

    @settings(max_examples=300)
    @given(st.sampled_from(sorted(FORMS)), st.sampled_from(["column", "key", "role", "part"]), st.data())
    def check(form, kind, data):
        row, name = copy.deepcopy(FORMS[form]), data.draw(st.from_regex("zq[a-z]{3}", fullmatch=True))
        messages = row.get("messages") or row["contents"]
        lists = [each[key] for each in dicts_in(messages) for key in each if isinstance(each[key], list)]
        if kind == "column":
            row[name] = text
        elif kind == "key":
            data.draw(st.sampled_from(list(dicts_in(messages))))[name] = text
        elif kind == "role" or not lists:
            messages.insert(data.draw(st.integers(0, len(messages))), says(name, text))
        else:
            part = data.draw(st.sampled_from([{"type": name, "text": text}, {name: {"text": text}}]))
            data.draw(st.sampled_from([each for each in lists if each])).append(part)
        try:
            (tokens,) = tokenize_dataset([row], smol, **QWEN)
        except ValueError as error:
            assert name in str(error) and "row 0" in str(error)
        else:
            assert any(text in smol.decode(each["input_ids"]) for each in flatten([tokens]))

    check()


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_mask": 0}, {"weight": 0.0}, {"Train": "false"}])
def test_a_turn_that_is_marked_is_not_learnt(mark, smol):  # noqa: F811
    (row,) = tokenize_dataset([[PLAIN[0], PLAIN[1] | mark, *PLAIN[2:]]], smol)
    assert learnt(row, smol) == ["Last reply.<|im_end|>"] and "First reply." in smol.decode(row["input_ids"])


def test_a_row_whose_label_is_false_is_not_learnt_unless_labels_are_classes(smol):  # noqa: F811
    rows = [{"messages": PLAIN, "label": label} for label in (False, True, 2)]
    data, warned = warnings_of(rows[:2], smol)
    assert len(data) == 1 and "row 0: its `label` is false" in warned
    with pytest.raises(ValueError, match="other labels than 0 and 1"):
        tokenize_dataset(rows, smol)
    assert len(tokenize_dataset(rows, smol, columns={"ignore": "label"})) == 3


def test_a_messages_other_keys_are_read_shown_ignored_or_named(smol):  # noqa: F811
    expected = tokenize_dataset([PLAIN[:2]], smol)[0]
    assert tokenize_dataset([[{"role": "user", "text": PLAIN[0]["content"], "id": 7}, PLAIN[1]]], smol)[0] == expected
    chat = [PLAIN[0] | {"mood": "calm"}, PLAIN[1]]
    for tokenize in (tokenize_chat, lambda chat, tokenizer: tokenize_dataset([chat], tokenizer)):
        with pytest.raises(ValueError, match="message 0 has the key 'mood'"):
            tokenize(chat, smol)
    assert tokenize_dataset([chat], smol, columns={"ignore": "mood"})[0] == expected
    template = smol.chat_template.replace("+ message['content']", "+ message.get('mood', '') + message['content']")
    assert "calm" in smol.decode(tokenize_dataset([chat], smol, chat_template=template)[0]["input_ids"])


def test_tokenize_chat_names_a_role_or_a_call_that_the_template_leaves_out(smol):  # noqa: F811
    with pytest.raises(ValueError, match="role is 'narrator'"):
        tokenize_chat([PLAIN[0], says("narrator", "Later."), PLAIN[1]], smol, **QWEN)
    calling = [PLAIN[0], says("assistant", "", tool_calls=[{"function": call} for call in CALLS])]
    with pytest.raises(ValueError, match="a tool call of message 1"):
        tokenize_chat(calling, smol, chat_template=TEMPLATES["gptoss"])


@pytest.mark.parametrize("name", ["label", "category"])
def test_a_text_beside_its_class_needs_columns(name, smol):  # noqa: F811
    rows = datasets.Dataset.from_list([{"text": "My card is lost.", name: "lost_card", "id": 1}])
    with pytest.raises(ValueError, match=re.escape(f'columns={{"prompt": "text", "completion": "{name}"}}')):
        tokenize_dataset(rows, smol, skip_bad_rows=True)
    for source in (rows, rows.class_encode_column(name)):
        data = tokenize_dataset(source, smol, columns={"prompt": "text", "completion": name})
        assert learnt(data[0], smol) == ["lost_card<|im_end|>"]
    assert tokenize_dataset(rows, smol, columns={"text": "text"})[0] == tokenize_dataset(["My card is lost."], smol)[0]


EXCHANGE = {"instruction": "Name the capital of Peru, please.", "output": "Lima"}


@pytest.mark.parametrize(
    "cell", ["Peru lies on the Pacific coast", "It is.", "秘鲁位于南美洲西部的海岸", list("abcde")]
)
def test_a_column_of_sentences_is_an_error(cell, smol):  # noqa: F811
    with pytest.raises(ValueError, match="`passage` holds text.*columns="):
        tokenize_dataset([EXCHANGE | {"passage": cell}], smol, skip_bad_rows=True)
    assert not warnings_of([EXCHANGE | {"passage": cell}], smol, columns={"ignore": ["Passage"]})[1]


@pytest.mark.parametrize(
    "cell", [7, "open qa", "https://example.org/a", EXCHANGE["instruction"], "### {instruction}\n### {output}"]
)
def test_ids_categories_and_copies_are_only_mentioned(cell, smol):  # noqa: F811
    data, warned = warnings_of([EXCHANGE | {"extra": cell.format(**EXCHANGE) if cell != 7 else cell}], smol)
    assert data[0] == tokenize_dataset([EXCHANGE], smol)[0] and "not used: `extra`" in warned


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_lenght": 8}, "`max_lenght` is not an argument.*Did you mean `max_length`"),
        ({"columns": {"prompt": ["instruction", "pasage"]}}, "columns names `pasage`"),
        ({"columns": {"instruction": "prompt"}}, "columns has the key 'instruction'"),
        ({"columns": ["instruction", "output"]}, "use a dict"),
    ],
)
def test_a_mistyped_argument_is_an_error(options, cause, smol):  # noqa: F811
    with pytest.raises(ValueError, match=cause):
        tokenize_dataset([EXCHANGE], smol, **options)


def test_tokenize_chat_refuses_a_mistyped_variable_and_passes_an_unused_one(smol):  # noqa: F811
    assert tokenize_chat(PLAIN, smol, reasoning_effort="low") == tokenize_chat(PLAIN, smol)
    with pytest.raises(ValueError, match="Did you mean `enable_thinking`"):
        tokenize_chat(PLAIN, smol, enable_thinkng=False)


@pytest.mark.parametrize("question", [{"role": "user"}, {"role": "user", "content": None}])
def test_an_answer_to_a_missing_question_is_not_learnt(question, smol):  # noqa: F811
    with pytest.raises(ValueError, match="row 0: message 0 is the user's, but has no `content`"):
        tokenize_dataset([{"messages": [question, says("assistant", "Lima")]}], smol)


def test_a_row_cannot_bring_a_template(smol):  # noqa: F811
    row = {"messages": PLAIN, "chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}
    with pytest.raises(ValueError, match="row 0: its `chat_template_kwargs` holds `chat_template`"):
        tokenize_dataset([row], smol)
    for stream in (False, True):
        with pytest.raises(ValueError, match="holds a `chat_template`"):
            sft(LeanSFTTrainer, smol, rows=[row], stream=stream).train()
    row["chat_template_kwargs"] = {"enable_thinking": False}
    assert learnt(tokenize_dataset([row], smol, **QWEN)[0], smol)[-1] == "Last reply.<|im_end|>"


@pytest.mark.parametrize(
    ("cell", "text"),
    [("é".encode(), "é"), (Decimal("1.50"), "1.50"), (np.int64(7), "7"), (np.float32(0.1), "0.1"), ([{"a": 1}], None)],
)
def test_cells_of_other_types_are_read(cell, text, smol):  # noqa: F811
    (row,) = tokenize_dataset([EXCHANGE | {"output": cell}], smol)
    assert learnt(row, smol) == [(text or json.dumps(cell)) + "<|im_end|>"]


def test_a_frame_from_a_dataset_gives_the_datasets_tokens(smol):  # noqa: F811
    calls = [[{"function": {"name": "f", "arguments": each}}] for each in ({"count": 3}, {"city": "Lyon"})]
    rows = [{"messages": [PLAIN[0], says("assistant", "", tool_calls=each)]} for each in calls]
    frame = datasets.Dataset.from_list(rows).to_pandas()
    assert tokenize_dataset(frame, smol, **QWEN).to_list() == tokenize_dataset(rows, smol, **QWEN).to_list()
