"""Made-up token ids in the shapes of common data, so that a benchmark needs no outside file."""

import random


def _ids(generator, count):
    return [generator.randrange(100, 1000) for _ in range(count)]


def _count(options):
    return options.steps * options.batch * options.accumulation


def _sequence(prompt, answer):
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def long(options):
    """Sequences of `max_length` tokens, all labelled."""
    generator = random.Random(0)
    return [_sequence([], _ids(generator, options.max_length)) for _ in range(_count(options))]


def mixed(options):
    """Sequences of very different lengths up to `max_length`, a third of each masked."""
    generator = random.Random(0)
    lengths = [max(6, int(options.max_length * generator.random() ** 2)) for _ in range(_count(options))]
    return [_sequence(_ids(generator, length // 3), _ids(generator, length - length // 3)) for length in lengths]


def shared_prompt(options):
    """One system prompt of 85% of `max_length`, then a short question and answer, as in classification."""
    generator, most = random.Random(0), max(2, options.max_length // 20)
    prompt = _ids(generator, options.max_length * 17 // 20)
    return [
        _sequence(prompt + _ids(generator, generator.randint(1, most)), _ids(generator, generator.randint(1, most)))
        for _ in range(_count(options))
    ]


def pairs(options):
    """Neighbours that share a prompt and differ in their answers, as preference pairs do."""
    generator, rows, half = random.Random(0), [], options.max_length // 2
    while len(rows) < _count(options):
        prompt = _ids(generator, generator.randint(4, half))
        rows += [_sequence(prompt, _ids(generator, generator.randint(2, half))) for _ in range(2)]
    return rows[: _count(options)]


WORKLOADS = {"long": long, "mixed": mixed, "shared-prompt": shared_prompt, "pairs": pairs}
