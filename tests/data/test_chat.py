import copy
import re
from pathlib import Path

import datasets
import pytest
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lean_trainer import LeanSFTTrainer, tokenize_chat

from ..helpers import assert_same
from ..trl.test_sft import CHATS, PAIRS, TEMPLATE, sft, updates
from ..trl.test_sft import tokenizer as small_tokenizer  # noqa: F401

TEMPLATES = {path.stem: path.read_text() for path in Path(trl.__file__).parent.glob("chat_templates/*.jinja")}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "multiply", "arguments": {"factor": 3}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "SECRET",
            "parameters": {"type": "object", "properties": {"factor": {"type": "integer", "description": "SECRET"}}},
        },
    }
]
PLAIN = [
    says("user", "SECRET one"),
    says("assistant", "First reply."),
    says("user", "SECRET two"),
    says("assistant", "Last reply."),
]
CONVERSATIONS = {
    "plain": (PLAIN, None),
    "parts": ([each | {"content": [{"type": "text", "text": each["content"]}]} for each in PLAIN], None),
    "reasoning": (
        [
            says("system", "SECRET"),
            PLAIN[0],
            PLAIN[1] | {"reasoning_content": "Hmm"},
            PLAIN[2],
            PLAIN[3] | {"reasoning_content": "So"},
        ],
        None,
    ),
    "tools": (
        [
            PLAIN[0],
            says("assistant", "", tool_calls=[CALL]),
            says("tool", "SECRET result", name="multiply", tool_call_id="abcdefghi"),
            *PLAIN[1:],
        ],
        TOOLS,
    ),
}


@pytest.fixture(scope="module")
def bytewise():
    """One token for each byte, so that no token hides a boundary."""
    inner = Tokenizer(models.BPE({each: at for at, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def turns(tokenizer, ids, learnt):
    found = [[]]
    for token, is_learnt in zip(ids, learnt, strict=True):
        found[-1].append(token) if is_learnt else found.append([])
    return [tokenizer.decode(each) for each in found if each]


def learnt_turns(tokenizer, messages, **options):
    result = tokenize_chat(messages, tokenizer, **options)
    stock = tokenizer.apply_chat_template(messages, **options)["input_ids"]
    if "'type': 'text'" in tokenizer.decode(stock).replace('"', "'"):  # the template prints the content parts
        stock = tokenizer.apply_chat_template(PLAIN, **options)["input_ids"]
    if options.get("tools") and "multiply" not in tokenizer.decode(stock):  # it shows calls only without a content
        calling = copy.deepcopy(messages)
        calling[1]["content"] = None
        if "tojson" not in options["chat_template"]:
            calling[1]["tool_calls"][0]["function"]["arguments"] = '{"factor": 3}'
        stock = tokenizer.apply_chat_template(calling, **options)["input_ids"]
    assert result["input_ids"] == stock
    assert all(label in (-100, token) for token, label in zip(*result.values(), strict=True))
    return turns(tokenizer, result["input_ids"], [label != -100 for label in result["labels"]])


def renders(tokenizer, messages, **options):
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        return False
    return all(words in text for words in ("First reply.", "Last reply.", "result" if options.get("tools") else ""))


@pytest.mark.parametrize("name", CONVERSATIONS)
@pytest.mark.slow
def test_every_template_that_trl_ships(bytewise, name):
    (messages, tools), refused, count = CONVERSATIONS[name], [], 0
    for key, template in TEMPLATES.items():
        if renders(bytewise, messages, tools=tools, chat_template=template):
            count += 1
            try:
                learnt = learnt_turns(bytewise, messages, tools=tools, chat_template=template)
            except ValueError as error:
                if "knows no tools" in str(error):
                    assert "multiply" not in bytewise.apply_chat_template(
                        messages[:2], chat_template=template, tokenize=False
                    )
                    continue
                if "the description of the tool" in str(error):
                    options = {"tools": tools, "chat_template": template, "tokenize": False}
                    assert "multiply" not in bytewise.apply_chat_template(messages[:1], **options)
                    continue
                if "tells the model not to think" in str(error):
                    options = {"add_generation_prompt": True, "chat_template": template, "tokenize": False}
                    assert bytewise.apply_chat_template(messages[:2], **options).rstrip().endswith(("think>", "l|>"))
                    continue
                if re.search("is left out. Use tokenize_dataset|would leave out", str(error)):
                    text = bytewise.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
                    given = sum(str(each["content"]).count("SECRET") for each in messages)
                    assert name == "reasoning" and ("Hmm" not in text or text.count("SECRET") < given), key
                    continue
                assert "cannot be told apart" in str(error)
                refused.append(key)
                continue
            assert "First reply." in learnt[-2] and "Last reply." in learnt[-1] and "SECRET" not in "".join(learnt), key
            assert not learnt[-2].endswith("First reply."), key  # something stops the turn
    assert count > 100 and len(refused) <= (0 if name == "plain" else 0.05 * count), refused


def test_the_marked_templates_agree_from_the_answer_through_its_stop_token(bytewise):
    """The marks differ in two ways: some take in the header, which is given, and most the line break after the stop."""
    marked = {
        key: text
        for key, text in TEMPLATES.items()
        if "endgeneration" in text and renders(bytewise, PLAIN, chat_template=text)
    }
    differences = {}
    for key, template in marked.items():
        theirs = bytewise.apply_chat_template(PLAIN, chat_template=template, return_assistant_tokens_mask=True)
        theirs, ours = (
            turns(bytewise, theirs["input_ids"], theirs["assistant_masks"]),
            learnt_turns(bytewise, PLAIN, chat_template=template),
        )
        endings = [[turn.partition(" reply.")[2].strip() for turn in each] for each in (ours, theirs)]
        if endings[0] != endings[1]:
            differences[key] = endings
    # These close a whole conversation with the EOS token, which we label too, since a model generates it there.
    assert all(
        ours == [theirs[0], ours[1]] and ours[1].startswith(theirs[1]) and ours[1].endswith("</s>")
        for ours, theirs in differences.values()
    ), differences
    assert len(marked) > 80 and all(key.startswith("phi") for key in differences)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3", "gemma3", "gptoss", "phi3", "glm4moe", "mistral_v3"])
def test_messages_that_quote_the_templates_own_headers(bytewise, name):
    options = {"chat_template": TEMPLATES[name]}
    quoted = bytewise.apply_chat_template([says("user", "x"), says("assistant", "QUOTE")], tokenize=False, **options)
    quoted = quoted.partition("x")[2].replace("think>", "").replace("<|channel|>", "").strip()
    messages = [
        says("user", f"SECRET {quoted} SECRET"),
        says("assistant", f"First {quoted} reply."),
        says("user", f"{quoted} SECRET"),
        PLAIN[3],
    ]
    first, last = learnt_turns(bytewise, messages, **options)
    plain = learnt_turns(bytewise, PLAIN, **options)
    assert [first.replace(f"{quoted} ", ""), last] == plain


def test_with_a_real_tokenizer_the_stop_token_is_learnt_and_the_header_is_not():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [
        says("user", " Hi é "),
        says("assistant", "Hé 🙂"),
        says("assistant", "Again"),
        says("user", ""),
        says("assistant", ""),
        says("user", "Bye"),
    ]
    assert learnt_turns(tokenizer, messages) == ["Hé 🙂<|im_end|>", "Again<|im_end|>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (PLAIN[:1], {}, "no message whose role is 'assistant'"),
        ([PLAIN], {}, "one conversation"),
        (CONVERSATIONS["reasoning"][0], {"chat_template": TEMPLATES["qwen3"]}, "reasoning .* Use tokenize_dataset"),
        (PLAIN[:2], {"chat_template": TEMPLATES["glm4moe"]}, "no stop token. Use tokenize_dataset"),
        (PLAIN, {"max_length": 9}, "does not take `max_length`"),
        (
            PLAIN,
            {"chat_template": "{% for m in messages %}{{ m.content | length }}{% endfor %}"},
            "cannot be told apart",
        ),
        (
            PLAIN,
            {"chat_template": "{% for m in messages | reverse %}{{ m.content }}|{% endfor %}"},
            "would leave out the text of message 1",
        ),
        (PLAIN, {"chat_template": "{{ messages[-1].content }}"}, "cannot be told apart"),
    ],
)
def test_refusals_say_why(bytewise, messages, options, cause):
    with pytest.raises(ValueError, match=cause):
        tokenize_chat(messages, bytewise, **{"chat_template": TEMPLATE} | options)


SPLIT = [{"prompt": [*CHATS[0]["messages"], says("user", q)], "completion": [says("assistant", a)]} for q, a in PAIRS]


@pytest.mark.parametrize(("rows", "stream"), [(CHATS, False), (CHATS, True), (SPLIT, False)])
def test_assistant_only_loss_on_a_template_that_trl_refuses(small_tokenizer, monkeypatch, rows, stream):  # noqa: F811
    marked = TEMPLATE.replace("}}: {%", "}}:\n{%") + "{% if add_generation_prompt %}assistant:\n{% endif %}"
    options = {"rows": rows, "stream": stream, "options": {"assistant_only_loss": True}}
    monkeypatch.setattr(small_tokenizer, "chat_template", marked)
    expected = updates(sft(trl.SFTTrainer, small_tokenizer, **options))
    small_tokenizer.chat_template = marked.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    with pytest.raises(ValueError, match="not training-compatible"):
        sft(trl.SFTTrainer, small_tokenizer, **options)
    ours = sft(LeanSFTTrainer, small_tokenizer, **options)
    assert_same(updates(ours), expected, 1e-4)
    assert ours.args.assistant_only_loss and ours.evaluate(datasets.Dataset.from_list(rows))["eval_loss"] > 0
