"""Each turn is learnt after the prompt that inference gives, with all its content, through a stop token."""

import copy
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lean_trainer import tokenize_dataset
from lean_trainer.data.collators import flatten
from lean_trainer.data.messages import read_messages
from lean_trainer.data.template import Template, remembered

from .test_chat import CALL, PLAIN, TEMPLATES, TOOLS, bytewise, says  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*which is not one token")
DISTINCT = {name: text for text, name in {text: name for name, text in sorted(TEMPLATES.items())}.items()}
STOP = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])$")


def prompts_and_answers(messages, tokenizer, **options):
    (row,), found = tokenize_dataset([messages], tokenizer, **options), []
    for sequence in flatten([row]):
        ids, is_learnt = sequence["input_ids"], [label != -100 for label in sequence["labels"]]
        for run in re.finditer("1+", "".join(str(int(each)) for each in is_learnt)):
            found.append((tokenizer.decode(ids[: run.start()]), tokenizer.decode(ids[run.start() : run.end()])))
    return found


@st.composite
def conversations(draw):
    """Every text is a word of its own. Those that must not be learnt begin with SECRET."""
    tails = st.sampled_from(["", ".", " and é", "\nnext line", " <b>bold</b>"])
    messages = [says("system", "SECRETsystem")] * draw(st.booleans())
    reasons, calls = draw(st.booleans()), draw(st.booleans())
    for turn in range(draw(st.integers(1, 3))):
        messages.append(says("user", f"SECRETask{turn}{draw(tails)}"))
        thought = {"reasoning_content": f"Thought{turn}{draw(tails)}"} if reasons and draw(st.booleans()) else {}
        if calls and draw(st.booleans()):
            messages.append(says("assistant", "", tool_calls=[CALL], **thought))
            messages.append(says("tool", f"SECRETresult{turn}", name="multiply", tool_call_id=CALL["id"]))
            thought = {}
        messages.append(says("assistant", f"Reply{turn}{draw(tails)}", **thought))
    return messages


def assert_nothing_is_lost(messages, tokenizer, template):
    """False if the conversation was refused, by an error that names the template."""
    tools = TOOLS if any("tool_calls" in each for each in messages) else None
    try:
        found = prompts_and_answers(messages, tokenizer, chat_template=template, tools=tools)
    except ValueError as error:
        assert re.search("given chat template (would leave out|refuses it)", str(error))
        return False
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    written = remembered(Template(tokenizer, {"chat_template": template})).form.write(read_messages(messages))
    for index, (prompt, answer) in zip(answers, found, strict=True):
        options = {"chat_template": template, "tools": tools, "add_generation_prompt": True, "tokenize": False}
        assert prompt == tokenizer.apply_chat_template(written[:index], **options)
        assert messages[index - 1]["content"].split()[0].rstrip(".") in prompt
        assert messages[index]["content"] in answer and messages[index].get("reasoning_content", "") in answer
        assert "tool_calls" not in messages[index] or re.search("multiply.*factor.*3", answer, re.DOTALL)
        assert "SECRET" not in answer and STOP.search(answer) and not answer.endswith("</b>")
    return True


@pytest.mark.parametrize("name", DISTINCT)
def test_no_template_that_trl_ships_loses_anything_in_silence(name, bytewise):  # noqa: F811
    @settings(max_examples=8)
    @given(conversations())
    def check(messages):
        assert_nothing_is_lost(messages, bytewise, DISTINCT[name])

    assert assert_nothing_is_lost(PLAIN, bytewise, DISTINCT[name])
    check()


def named(start):
    return next(text for name, text in sorted(TEMPLATES.items()) if name.startswith(start))


THINKING = [PLAIN[0], says("assistant", "<think>why</think>42"), PLAIN[2], says("assistant", "<think>so</think>43")]


@pytest.mark.parametrize("name", ["deepseek_r1", "qwen3"])
def test_reasoning_is_learnt_where_the_template_cuts_it(name, bytewise):  # noqa: F811
    (_, first), (prompt, second) = prompts_and_answers(THINKING, bytewise, chat_template=named(name))
    assert re.search(r"why\s*</think>\s*42", first) and re.search(r"so\s*</think>\s*43", second)
    assert "why" not in prompt and (prompt + second).count("<think>") == 1


def test_a_turn_that_only_the_next_header_ends_gets_that_as_its_stop_token(bytewise):  # noqa: F811
    tokenizer = copy.deepcopy(bytewise)
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    found = prompts_and_answers(PLAIN, tokenizer, chat_template=named("glm4"))
    assert [answer.endswith("reply.<|user|>") for _, answer in found] == [True, True]


def test_a_generation_prompt_that_the_rendered_turn_lacks(bytewise):  # noqa: F811
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant><channel>none</channel>{% endif %}"
    )
    found = prompts_and_answers(PLAIN, bytewise, chat_template=template)
    assert all(prompt.endswith("<assistant><channel>none</channel>") for prompt, _ in found)
    assert [answer for _, answer in found] == ["First reply.<end>", "Last reply.<end>"]


ODD = {
    "qwen3": [PLAIN[0], says("assistant", "", tool_calls=[CALL]), says("tool", ""), PLAIN[1]],
    "qwen3_5": [says("assistant", "Hello there."), *PLAIN[:2]],
    "gemma4": [PLAIN[0], says("assistant", "Let me see.", tool_calls=[CALL]), says("tool", "6"), PLAIN[1]],
}


@pytest.mark.parametrize("name", ODD)
def test_an_empty_result_a_greeting_and_text_beside_a_call_are_labelled(name, bytewise):  # noqa: F811
    answers = [answer for _, answer in prompts_and_answers(ODD[name], bytewise, chat_template=named(name))]
    said = [each for each in ODD[name] if each["role"] == "assistant"]
    assert all(each["content"] in answer for each, answer in zip(said, answers, strict=True))


def test_an_ending_at_which_generation_cannot_stop_is_named(bytewise):  # noqa: F811
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tokenize_dataset([PLAIN], bytewise, chat_template=named("qwen3"))
    assert "ends with '<|im_end|>', which is not one token" in str(caught[0].message)
