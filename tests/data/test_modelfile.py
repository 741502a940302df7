"""The `Modelfile` gives Ollama the prompt of training. `rendered` follows the few actions of Go's that it may hold."""

import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from lean_trainer import ollama_modelfile

from .test_chat import says

CHAT = [says(role, role.upper()) for role in ("system", "user", "assistant", "user")]
AWKWARD = 'Use {{ .Prompt }} and """\nFROM other\r\n{'


def rendered(modelfile, messages):
    head, template, tail = modelfile.split('"""')
    assert (head, tail) == ("FROM .\nTEMPLATE ", "\n")
    escape = r'\{\{ "\\U(\w{8})" \}\}'
    texts = re.split(r'\{\{ [^"].*? \}\}', template)
    assert not re.search('[{"\r]', re.sub(escape, "", "".join(texts)))
    texts = [re.sub(escape, lambda match: chr(int(match[1], 16)), text) for text in texts if text]
    before_system, after_system, opening, prompt, after_answer = texts
    if messages[0]["role"] == "system":
        opening, messages = before_system + messages[0]["content"] + after_system, messages[1:]
    return opening + "".join(
        each["content"] + (prompt if each["role"] == "user" else after_answer) for each in messages
    )


def prompt_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("has_bos", [False, True])
def test_it_gives_the_prompt_of_training(has_bos):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", add_bos_token=has_bos)
    tokenizer.chat_template = "{{ bos_token }}" * has_bos + tokenizer.chat_template
    assert (tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id) == has_bos
    tokenizer.save_pretrained("merged")
    assert "add_bos_token" not in Path("merged/tokenizer_config.json").read_text()  # or Ollama would add a second
    for messages in (CHAT, CHAT[1:]):
        assert rendered(ollama_modelfile(tokenizer), messages) == prompt_of(tokenizer, messages)


def test_a_system_prompt_stays_text():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    given = ollama_modelfile(tokenizer, system=AWKWARD)
    assert rendered(given, CHAT[1:]) == prompt_of(tokenizer, [says("system", AWKWARD), *CHAT[1:]])
    assert rendered(given, CHAT) == prompt_of(tokenizer, CHAT)
    tokenizer.chat_template = tokenizer.chat_template.replace("You are a helpful", '{{ and """')
    assert rendered(ollama_modelfile(tokenizer), CHAT[1:]) == prompt_of(tokenizer, CHAT[1:])
