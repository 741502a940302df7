"""The end of a run: the held-out figures and answers, the plot, and the commands that serve the model."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..data.preview import printable
from .rows import SHOWN, Quiz

Scores = Mapping[str, Any]  # `metrics`, `answers` and the evaluation's `seconds`
_METRICS = {"loss": "{:.3f}", "exact_match": "{:.1%}", "preferred": "{:.1%}"}
_WIDTH = 200  # characters of a text


def comparison(quiz: Quiz, tokenizer: Any, before: Scores, after: Scores) -> Iterator[str]:
    rows = zip(quiz.questions[:SHOWN], quiz.expected(tokenizer), before["answers"], after["answers"], strict=False)
    for question, *answers in rows:
        prompt = tokenizer.decode(question.prompt)
        yield f"\nPrompt:   {'...' * (len(prompt) > _WIDTH)}{printable(prompt[-_WIDTH:])}"
        for name, text in zip(("Expected:", "Before:", "After:"), answers, strict=True):
            yield f"{name:<10}{printable(text[:_WIDTH])}{'...' * (len(text) > _WIDTH)}"
    yield f"\n{'Held-out rows':<16}{'before':>10}{'after':>10}"
    for name, form in _METRICS.items():
        if name in after["metrics"]:
            figures = "".join(f"{form.format(each['metrics'][name]):>10}" for each in (before, after))
            yield f"{name.replace('_', ' '):<16}{figures}"
    if not after["metrics"]["loss"] < before["metrics"]["loss"]:
        yield "The held-out loss did not fall. Try a lower --learning_rate, or more rows."


def plot(history: Sequence[Mapping[str, float]], first_loss: float | None, best_step: int | None, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, name, marker in (("loss", "training", ""), ("eval_loss", "held out", "o")):
        points = {entry["step"]: entry[key] for entry in history if key in entry}
        if key == "eval_loss" and first_loss is not None:
            points = {0: first_loss, **points}
        if points:
            axes.plot(list(points), list(points.values()), label=name, marker=marker)
    if best_step:
        axes.axvline(best_step, color="grey", linestyle=":", label="the step that was kept")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(file, dpi=120)


def serving(merged: Path) -> Iterator[str]:
    yield "Serve it with any of:"
    if (merged / "Modelfile").is_file():
        yield f"  {shlex.join(['ollama', 'create', 'tuned', '-f', str(merged / 'Modelfile')])} && ollama run tuned"
    yield f"  {shlex.join(['vllm', 'serve', str(merged)])}"
    yield f"  {shlex.join(['transformers', 'serve', str(merged)])}"
