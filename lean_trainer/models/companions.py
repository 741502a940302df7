"""The files that go with a model's weights: its tokenizer, its chat template and whatever else its loaders read."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel

from .source import downloaded, files_of, provenance_of

_WEIGHT_FILE = re.compile(r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_VOCABULARIES = ["*.model", "tokenizer.model.v*", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"]
# These repeat what a tokenizer holds, so the base's copies could contradict the trained one.
_TOKEN_LISTS = ["special_tokens_map.json", "added_tokens.json"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json", *_TOKEN_LISTS]
_OTHERS = ["*processor_config.json"]
PATTERNS = ["config.json", *_VOCABULARIES, *_TOKENIZER, *_OTHERS, "*.py"]


def is_a_weight_file(name: str) -> bool:
    return bool(_WEIGHT_FILE.fullmatch(name))


def is_a_models_file(name: str) -> bool:
    """Whether a loader would take this file for a part of the model beside it."""
    own = ["config.json", "generation_config.json", *_VOCABULARIES, *_TOKENIZER, *_OTHERS]
    return is_a_weight_file(name) or any(fnmatch(name, pattern) for pattern in own)


def tokenizer_in(folder: Path | None, trust_remote_code: bool | None) -> Any:
    """None if the folder has none."""
    for file, loader in (("processor_config.json", AutoProcessor), ("tokenizer_config.json", AutoTokenizer)):
        if folder is not None and (folder / file).is_file():
            return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
    return None


def complete_source(model: PreTrainedModel) -> Path | None:
    """The folder of the model's checkpoint, with the small files that loading it did not fetch."""
    known = provenance_of(model)
    if not known.is_complete:
        known.folder, known.is_complete = downloaded(model.name_or_path, known.folder, PATTERNS), True
    return known.folder


def write_companions(folder: Path, source: Path | None, tokenizer: Any) -> None:
    """Save the tokenizer, and add the files that it does not write from where it and the model came from."""
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        words = getattr(tokenizer, "tokenizer", tokenizer)
        origin = _origin_of(words, source)
        _copy(origin, folder, _VOCABULARIES)
        if origin is not None:
            _write_token_lists(folder, origin, words)
    _copy(source, folder, _OTHERS)
    configs = folder.glob("*config.json")
    if any("auto_map" in json.loads(file.read_text(encoding="utf-8")) for file in configs):
        _copy(source, folder, ["*.py"])


def _origin_of(tokenizer: Any, source: Path | None) -> Path | None:
    """A folder with the tokenizer's own files. A checkpoint of Trainer's may lack those that the base's folder has."""
    name = tokenizer.name_or_path
    own = Path(name) if name and Path(name).is_dir() else next((file.parent for file in files_of(tokenizer)), None)
    own = downloaded(name, own, _VOCABULARIES + _TOKEN_LISTS) if own != source else own
    if own is not None and any(next(own.glob(pattern), None) for pattern in _VOCABULARIES):
        return own
    if source is None or not any(next(source.glob(pattern), None) for pattern in _VOCABULARIES):
        return own
    try:
        theirs = AutoTokenizer.from_pretrained(source, trust_remote_code=False).get_vocab()
    except (OSError, ValueError, ImportError):
        return own
    ours, added = tokenizer.get_vocab(), set(tokenizer.get_added_vocab().values())
    return source if all(ours.get(token) == at or at in added for token, at in theirs.items()) else own


def _copy(source: Path | None, folder: Path, patterns: list[str]) -> None:
    for file in (file for pattern in patterns for file in source.glob(pattern)) if source is not None else ():
        if file.is_file() and not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def _write_token_lists(folder: Path, origin: Path, tokenizer: Any) -> None:
    """A loader that reads a SentencePiece model, as Ollama does, learns of further tokens only from these."""
    added = {token: at for token, at in tokenizer.get_added_vocab().items() if at >= tokenizer.vocab_size}
    if added and ((origin / "added_tokens.json").is_file() or (folder / "tokenizer.model").is_file()):
        (folder / "added_tokens.json").write_text(json.dumps(added, indent=2), encoding="utf-8")
    if (origin / "special_tokens_map.json").is_file():
        named = dict(tokenizer.special_tokens_map)
        others = [token for token in tokenizer.all_special_tokens if token not in named.values()]
        fields = named | ({"additional_special_tokens": others} if others else {})
        (folder / "special_tokens_map.json").write_text(json.dumps(fields, indent=2), encoding="utf-8")


def write_chat_template(folder: Path, template: str) -> None:
    """transformers prefers this file to any template in the tokenizer's config."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
