"""`lean-train`, from a file to an evaluated and exported model."""

import base64
import json
import os
import re
import signal
import sys
import threading
from dataclasses import fields
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from lean_trainer import LeanConfig, tokenize_dataset
from lean_trainer.command.__main__ import main
from lean_trainer.command.callbacks import TimeLeft
from lean_trainer.command.options import parse
from lean_trainer.command.rows import Rows

from .helpers import run_python

ROWS = [{"prompt": f"Is {n} a number?", "completion": "yes"} for n in range(40)]
ADAPTER, MERGED = Path("outputs/adapter"), Path("outputs/adapter-merged")


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(small_model, capsys):
    write(ROWS)

    def run(*flags):
        main(["--model", small_model, "--dataset", "rows.jsonl", "--bf16", "false", *map(str, flags)])
        return capsys.readouterr().out

    return run


def results(folder=ADAPTER):
    return json.loads((folder / "results.json").read_text())


def weights(folder=ADAPTER):
    return load_file(folder / "adapter_model.safetensors")


def last_state(folder=ADAPTER):
    checkpoint = max(folder.glob("checkpoint-*"), key=lambda each: int(each.name.partition("-")[2]))
    return json.loads((checkpoint / "trainer_state.json").read_text())


def assert_equal(one, other):
    assert one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def test_a_file_alone_is_a_whole_run_whose_model_is_not_replaced(run):
    output = run()
    for shown in ("36 rows will train, and 4 are held out", "⟦yes<|im_end|>⟧", "The run fits", "will take about"):
        assert shown in output
    assert output.count("Before:") == output.count("After:") == 3 and f"-f {MERGED}/Modelfile" in output
    state, found = last_state(), results()
    assert state["epoch"] == 3 and state["global_step"] == 15
    assert found["after"]["loss"] < found["before"]["loss"] and "exact_match" in found["after"]
    assert (ADAPTER / "curves.png").read_bytes().startswith(b"\x89PNG") and (MERGED / "Modelfile").is_file()
    ids = torch.arange(10, 30)[None]
    adapted, merged = AutoPeftModelForCausalLM.from_pretrained(ADAPTER), AutoModelForCausalLM.from_pretrained(MERGED)
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)

    first = weights()
    for flags in ([], ["--output_dir", "other", "--merged_dir", MERGED]):
        with pytest.raises(SystemExit, match="holds a finished model.*--overwrite"):
            run(*flags)
    assert_equal(weights(), first)
    run("--overwrite", "--steps", 2)
    assert last_state()["global_step"] == 2 and not all(weights()[name].equal(first[name]) for name in first)


def test_the_best_step_is_kept_and_exact_matches_are_counted(run):
    write([row | {"completion": "no no"} for row in ROWS[:2]], "other.jsonl")
    run("--eval_dataset", "other.jsonl", "--steps", 20, "--learning_rate", 0.03, "--eval_steps", 4)
    losses = {each["step"]: each["eval_loss"] for each in last_state()["log_history"] if "eval_loss" in each}
    best, found = min(losses, key=losses.get), results()
    assert found["step"] == best < 20 and found["after"]["loss"] == pytest.approx(losses[best])
    assert_equal(weights(), weights(ADAPTER / f"checkpoint-{best}"))
    assert "After:    yes" in run("--overwrite", "--steps", 20, "--learning_rate", 0.03, "--save_strategy", "no")
    assert (results()["before"]["exact_match"], results()["after"]["exact_match"]) == (0, 1)


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 7)])
def test_a_signal_saves_and_the_same_command_ends_with_the_same_weights(number, step, run, monkeypatch):
    flags = ["--steps", 7, "--eval_steps", 4, "--learning_rate", 0.01]
    run(*flags, "--output_dir", "whole")
    begin = TimeLeft.on_step_begin

    def interrupting(self, args, state, *rest, **more):
        begin(self)
        if state.global_step == step - 1:
            os.kill(os.getpid(), number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(TimeLeft, "on_step_begin", interrupting)
        run(*flags)
    assert stop.value.code == 128 + number and last_state()["global_step"] == step and not MERGED.exists()
    with pytest.raises(SystemExit, match="unfinished run that differs in rank"):
        run(*flags, "--rank", 4)
    write(ROWS[1:])
    with pytest.raises(SystemExit, match="differs in the data"):
        run(*flags)
    write(ROWS)
    assert f"Resuming from {ADAPTER}/checkpoint-{step}" in run(*flags)
    assert_equal(weights(), weights(Path("whole")))
    assert results() == results(Path("whole")) and last_state()["global_step"] == 7


def test_pairs_train_with_dpo(run):
    write([{"prompt": row["prompt"], "chosen": "yes", "rejected": "not at all"} for row in ROWS])
    assert "36 pairs will train" in run("--steps", 4, "--learning_rate", 0.01)
    found = results()
    assert found["before"]["loss"] == pytest.approx(0.6931, abs=1e-3) and found["after"]["loss"] < 0.6
    assert found["after"]["preferred"] == 1 and not (ADAPTER / "ref").exists() and (MERGED / "config.json").exists()


ASKED = [{"role": "user", "content": "Well?"}]
YES, NO = ({"role": "assistant", "content": text} for text in ("Yes", "No"))
PAIRS = {
    "strings": {"prompt": "Well?", "chosen": "Yes", "rejected": "No"},
    "messages": {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
    "whole conversations": {"prompt": "Well?", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
    "sharegpt": {"conversations": ASKED, "chosen": {"from": "gpt", "value": "Yes"}, "rejected": NO},
    "ms-swift": {"messages": [*ASKED, YES], "rejected_response": "No"},
    "openai": {"input": {"messages": ASKED}, "preferred_output": [YES], "non_preferred_output": [NO]},
}


@pytest.mark.filterwarnings("ignore:These columns")
@pytest.mark.parametrize("name", PAIRS)
def test_every_form_of_a_pair_gives_both_conversations(name, tokenizer_of_few_words):
    write([PAIRS[name]])
    rows = Rows(parse(["--dataset", "rows.jsonl"]).options, tokenizer_of_few_words, None, 0)
    expected = tokenize_dataset([[*ASKED, YES], [*ASKED, NO]], tokenizer_of_few_words)
    assert rows.has_pairs and rows.train[0] == expected[:]


def test_every_row_trains_or_is_held_out_with_its_copies_and_nothing_is_cut(tokenizer_of_few_words):
    write([*ROWS * 3, {"prompt": "long " * 2000, "completion": "yes"}])
    rows = Rows(parse(["--dataset", "rows.jsonl"]).options, tokenizer_of_few_words, 32_000, 0)
    trained, held = ({tuple(ids) for ids in each["input_ids"]} for each in (rows.train, rows.held_out))
    assert len(rows.train) + len(rows.held_out) == 121 and len(held) == 4 and not trained & held
    assert rows.tally.longest > 2048


def test_a_yaml_file_takes_every_flag_and_the_command_line_overrides_it():
    lines = ["dataset: [a.csv, b.csv]", "learning_rate: 2e-4", "rank: 8", "offload: off", "save_strategy: no"]
    lines += ["columns: {prompt: [a, b]}", "fused_loss: false", "lr_scheduler_kwargs: {min_lr: 0.1}"]
    Path("run.yaml").write_text("\n".join(lines))
    settings = parse(["--config", "run.yaml", "--rank", "4"])
    assert settings.lean == LeanConfig(offload="off", fused_loss=False) and settings.options.rank == 4
    assert settings.options.dataset == ["a.csv", "b.csv"] and settings.options.chosen_columns() == {
        "prompt": ["a", "b"]
    }
    args = TrainingArguments(**settings.arguments(100, 576, has_pairs=False, evaluates=True))
    assert (args.learning_rate, args.save_strategy, args.lr_scheduler_kwargs) == (2e-4, "no", {"min_lr": 0.1})


def test_the_help_lists_every_field(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    listed = set(re.findall(r"--(\w+)", capsys.readouterr().out))
    assert listed >= {each.name for kind in (TrainingArguments, LeanConfig) for each in fields(kind) if each.init}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset absent.jsonl", "absent.jsonl is not a file"),
        ("--dataset old.csv", "Save it as UTF-8"),
        ("--dataset classes.csv", "--columns prompt="),
        ("--columns text", "--columns is"),
        ("--rank 0", "--rank is 0"),
        ("--steps 1 --max_steps 2", "the same setting"),
        ("--max_length 99999999", "the model holds only"),
        ("--max_length 4", "skip_bad_rows"),
        ("--memory_budget lots", "use a size such as"),
        ("--config classes.csv", "must hold a line such as"),
        ("--config absent.yaml", "absent.yaml"),
        ("--chat_template_kwargs no", "use a JSON object"),
        ("--output_dir rows.jsonl/out", "cannot be written"),
        ("--merged_dir small", "three different folders"),
        ("--output_dir busy", "Another run is writing"),
        ("--model busy", "busy"),
        ("--eval_steps 2 --save_steps 3", "multiple of the evaluation steps"),
    ],
)
def test_a_mistake_gives_a_short_message_and_trains_nothing(flags, cause, run):
    Path("old.csv").write_bytes("prompt,completion\nCafé?,Oui\n".encode("cp1252"))
    Path("classes.csv").write_text("text,label\nHello,greeting\n")
    with FileLock("busy/_run.lock"), pytest.raises(SystemExit, match=f"(?s)^lean-train: .*{cause}") as stop:
        run(*flags.split())
    assert "--traceback" not in stop.value.code and not list(Path().glob("**/checkpoint-*"))


def test_pairs_without_trl_say_what_to_install(run, monkeypatch):
    write([PAIRS["strings"]])
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(SystemExit, match="pip install trl"):
        run()


def test_a_base_model_learns_a_few_documents_with_qalora(run, small_model):
    tokenizer = AutoTokenizer.from_pretrained(small_model)
    Path(small_model, "chat_template.jinja").unlink()
    Path("docs").mkdir()
    Path("docs/a.txt").write_text("The quick brown fox. " * 5)
    flags = "--dataset docs --load_in_4bit --qalora --checkpointing --offload disk --verify --steps 2"
    output = run(*flags.split())
    assert "1 row will train, and none is held out" in output and "verify: ok" in output
    assert all(weight.any() for name, weight in weights().items() if "lora_B" in name)
    assert len(AutoTokenizer.from_pretrained(MERGED)) == len(tokenizer)


class Hub(BaseHTTPRequestHandler):
    """The part of the Hub's API that an upload needs."""

    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers["Content-Length"])), {}
        if self.path.endswith("/repos/create"):
            self.server.created = json.loads(body)
            answer = {"url": f"http://{self.headers['Host']}/team/tuned"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            answer = {
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]
            }
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files = {each["path"]: base64.b64decode(each["content"]) for each in files}
            answer = {"commitUrl": f"http://{self.headers['Host']}/team/tuned/commit/1", "commitOid": "1"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.mark.slow
def test_it_pushes_the_adapter_and_neither_the_token_nor_the_data(small_model):
    write(ROWS)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        flags = "--dataset rows.jsonl --steps 1 --push_to_hub --hub_model_id team/tuned --hub_token hf_madeup"
        place = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "no_proxy": "127.0.0.1",
            "HF_HUB_DISABLE_XET": "1",
        }
        run_python("-m", "lean_trainer.command", "--model", small_model, *flags.split(), **place)
        hub.shutdown()
    assert hub.files["adapter_model.safetensors"] == (ADAPTER / "adapter_model.safetensors").read_bytes()
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert not any(name.startswith(("_", "checkpoint")) for name in hub.files)
    assert not any(b"hf_madeup" in file.read_bytes() for file in ADAPTER.rglob("*") if file.is_file())
