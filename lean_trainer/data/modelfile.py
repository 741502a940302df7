"""A chat template as a `Modelfile`, for Ollama, which reads Go's templates and not Jinja's."""

from contextlib import suppress
from typing import Any

from .messages import Message
from .template import Processor, RenderingError, Template, word

_PLACE = word("content")


def ollama_modelfile(tokenizer: Processor, *, system: str | None = None, **template_kwargs: Any) -> str:
    """The text of a `Modelfile` to put in a merged model's folder. It covers system, user and assistant messages.

    Args:
        tokenizer: one with the chat template that was trained.
        system: the system prompt for requests that bring none. By default it is the template's own.
        template_kwargs: passed to `apply_chat_template`, such as `enable_thinking`.

    Raises:
        ValueError: if the template does not put each message's text between fixed texts.
    """
    template = Template(tokenizer, template_kwargs)
    opening, _, after_answer, prompt = _around(template, "user", "assistant", "user")
    with suppress(*() if system else (RenderingError,)):  # some templates have no system role
        before, after, _ = _around(template, "system", "user")
        default = before + _literal(system) + after if system else opening
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + default + "{{ end }}"
    question = '{{ if eq .Role "user" }}{{ .Content }}' + prompt + "{{ end }}"
    answer = '{{ if eq .Role "assistant" }}{{ .Content }}' + after_answer + "{{ end }}"
    whole = opening + "{{ range .Messages }}" + question + answer + "{{ end }}"
    return f'FROM .\nTEMPLATE """{whole}"""\n'


def _around(template: Template, *roles: str) -> list[str]:
    """The texts before, between and after messages of these roles.

    A BOS token stays in them. Ollama adds one only under `add_bos_token`, which transformers no longer saves.
    """
    messages = template.form.write([Message(role, _PLACE) for role in roles])
    texts = template.render_written(messages, prompts=True).split(_PLACE)
    if len(texts) != len(roles) + 1:
        raise RenderingError(f"{template.name} does not show each message once, so it has no Modelfile.")
    return list(map(_literal, texts))


def _literal(text: str) -> str:
    """Braces would be Go's code and quotation marks could end the string, and a Modelfile drops control characters."""

    def escaped(character: str) -> str:
        if character in "\n\t" or (character.isprintable() and character not in '{"'):
            return character
        return '{{ "\\U' + f"{ord(character):08x}" + '" }}'

    return "".join(map(escaped, text))
