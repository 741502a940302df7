"""Files as people really save them give the clean file's result, or a message that names the cause."""

import gzip
import json
import os
from pathlib import Path

import datasets
import pandas
import pytest

from lean_trainer import tokenize_dataset

from .test_dataset import learnt, smol, warnings_of  # noqa: F401

CLEAN = [{"prompt": "Add 1, 2; then stop", "completion": "3"}, {"prompt": "Café?", "completion": "NA"}]
COMMAS = 'prompt,completion\n"Add 1, 2; then stop",3\nCafé?,NA\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)
SAVED_AS = {
    "commas.csv": COMMAS,
    "semicolons and a BOM.csv": '\ufeffprompt;completion\r\n"Add 1, 2; then stop";3\r\nCafé?;NA\r\n',
    "tabs.tsv": "prompt\tcompletion\nAdd 1, 2; then stop\t3\nCafé?\tNA\n",
    "spaces after the commas.csv": 'prompt, completion\n"Add 1, 2; then stop", "3"\nCafé?, NA\n',
    "capitals and empty rows.CSV": 'Prompt, Completion\n\n"Add 1, 2; then stop",3\n,\nCafé?,NA\n,\n',
    "a title.csv": "My rows,\n\n" + COMMAS,
    "excel's hint.csv": "sep=,\n" + COMMAS,
    "old line ends.csv": COMMAS.replace("\n", "\r"),
    "two files joined [1].csv": COMMAS.replace("Café?", "prompt,completion\nCafé?"),
    "other names.csv": COMMAS.replace("prompt,completion", "Question,Answer"),
    "lines.jsonl": LINES,
    "lines under another name.json": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "a list.json": json.dumps(CLEAN, indent=2),
    "a list on one line.json": json.dumps(CLEAN),
    "two lists joined.json": "\n".join(json.dumps([row], indent=1) for row in CLEAN),
    "quoted by a spreadsheet.tsv": 'prompt\tcompletion\n"Add 1, 2; then stop"\t3\nCafé?\tNA\n',
    "under a key.json": json.dumps({"version": 1, "data": CLEAN}),
    "by columns.json": pandas.DataFrame(CLEAN).to_json(),
    "indented rows.jsonl": "\n".join(json.dumps(row, indent=1) for row in CLEAN),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_it_gives_the_clean_result(name, smol):  # noqa: F811
    Path(name).write_bytes(SAVED_AS[name].encode())
    data, warned = warnings_of(name, smol)
    assert data.to_list() == tokenize_dataset(CLEAN, smol).to_list()
    assert not warned and os.listdir() == [name]


def test_every_other_source_gives_the_same(smol):  # noqa: F811
    table = datasets.Dataset.from_list(CLEAN)
    table.to_parquet("rows.parquet")
    Path("rows.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    sources = [Path("rows.parquet"), "rows.jsonl.gz", table, table.with_format("numpy"), table.to_iterable_dataset()]
    for source in (*sources, table.to_pandas(), iter(CLEAN)):
        assert tokenize_dataset(source, smol).to_list() == tokenize_dataset(CLEAN, smol).to_list()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.csv", COMMAS.encode("cp1252"), "Save it as UTF-8"),
        ("rows.csv", COMMAS.encode("utf-16"), "Save it as UTF-8"),
        ("rows.csv", b"text\nan unquoted, and so longer, row\n", r"line 2\): it has more cells than headings"),
        ("rows.csv", b'prompt,completion\na,b\n"open,c\n', "quotation mark in the row at line 3"),
        ("rows.csv", b"prompt,Prompt,completion\na,b,c\n", "several columns named 'prompt'"),
        ("rows.csv", b"Hello,Hi\nWell?,Yes\n", "no line that names its columns"),
        ("rows.csv", b"prompt,completion\n", "no rows"),
        ("rows.csv", b"", "no rows"),
        ("rows.json", json.dumps(CLEAN, indent=1).encode()[:-9], "not valid JSON at line"),
        ("rows.json", json.dumps({"train": CLEAN, "test": CLEAN}).encode(), "several lists of rows"),
        ("rows.parquet", b"PAR1 cut", "cannot be read"),
        ("rows.xlsx", b"PK", "unknown kind"),
    ],
)
def test_the_cause_is_named(name, content, cause, smol):  # noqa: F811
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        tokenize_dataset(name, smol)


def test_a_broken_line_is_named_and_the_others_are_used(smol):  # noqa: F811
    Path("rows.jsonl").write_text(LINES + '\n{"prompt": "cut\n' + LINES)
    data, warned = warnings_of("rows.jsonl", smol, skip_bad_rows=True)
    assert len(data) == 4 and "row 2 (line 4): it is not valid JSON" in warned


@pytest.mark.parametrize("written", ['"2024-05-03"', '{"when": "2024-05-03", "ok": true, "é": null}', "1.50", '"007"'])
def test_an_answer_is_learnt_as_it_was_written(written, smol):  # noqa: F811
    Path("rows.jsonl").write_text(f'{{"prompt": "When?", "completion": {written}}}\n')
    assert learnt(tokenize_dataset("rows.jsonl", smol)[0], smol) == [written.strip('"') + "<|im_end|>"]


def test_an_edited_file_is_read_afresh(smol):  # noqa: F811
    for answer in ("one", "two"):
        Path("rows.csv").write_text(f"prompt,completion\nWhich?,{answer}\n")
        assert learnt(tokenize_dataset("rows.csv", smol)[0], smol) == [f"{answer}<|im_end|>"]


def test_every_token_of_a_long_text_is_learnt_once(smol):  # noqa: F811
    text = "".join(f"Line {number} of the book.\n\n" for number in range(300))
    Path("book.txt").write_text(text)
    data = tokenize_dataset("book.txt", smol, max_length=64)
    predicted = [token for row in data for token in row["labels"][1:]]
    assert smol.decode(data[0]["input_ids"][:1] + predicted) == text + smol.eos_token
    assert max(map(len, data["input_ids"])) == 64


def test_unquoted_commas_stop_it_unless_the_rows_may_be_skipped(smol):  # noqa: F811
    Path("rows.csv").write_text("prompt,completion\n" + "Well?,Yes\n" * 5 + "Well?,Yes, indeed\n" * 95)
    with pytest.raises(ValueError, match=r"(?s)95 of the first 100 rows.*row 5 \(line 7\).*90 more.*skip_bad_rows"):
        tokenize_dataset("rows.csv", smol)
    data, warned = warnings_of("rows.csv", smol, skip_bad_rows=True)
    assert len(data) == 5 and "95 of the 100 rows" in warned


def test_quotation_marks_in_a_tsv_never_swallow_rows(smol):  # noqa: F811
    Path("rows.tsv").write_text('prompt\tcompletion\nA?\t"Hello\nB?\tthere\nC?\tand bye"\n')
    with pytest.raises(ValueError, match="Lines 2 to 4 of rows.tsv"):
        tokenize_dataset("rows.tsv", smol)
    Path("rows.tsv").write_text('prompt\tcompletion\nA?\t"Hello," he said\nB?\tbye"\n')
    assert learnt(tokenize_dataset("rows.tsv", smol)[0], smol) == ['"Hello," he said<|im_end|>']
    Path("rows.tsv").write_text('prompt\tcompletion\nA?\t"Two\nlines"\n')
    assert learnt(tokenize_dataset("rows.tsv", smol)[0], smol) == ["Two\nlines<|im_end|>"]


def test_columns_name_the_heading_of_a_table(smol):  # noqa: F811
    Path("rows.csv").write_text("A title\nSubject;Body;Reply;Notes\nHello;Are you there?;Yes;Sent on a rainy day.\n")
    with pytest.raises(ValueError, match="no line that names its columns.*columns="):
        tokenize_dataset("rows.csv", smol)
    data, warned = warnings_of("rows.csv", smol, columns={"prompt": ["subject", "Body"], "completion": "Reply"})
    assert data[0] == tokenize_dataset([{"prompt": "Hello\n\nAre you there?", "completion": "Yes"}], smol)[0]
    assert not warned


def write_files(**files):
    for name, text in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)


def test_several_files_and_a_folder_are_read(smol):  # noqa: F811
    write_files(**{"a.txt": "First text.", "more/b.md": "Second text.", ".hidden/c.txt": "No."})
    expected = tokenize_dataset(["First text.", "Second text."], smol).to_list()
    for source in ("docs", ["docs/a.txt", "docs/more/b.md"], [Path("docs/a.txt"), "docs/more"]):
        assert tokenize_dataset(source, smol).to_list() == expected
    for typo in (["docs/c.txt"], ["docs/a.txt", "docs/b.mf"]):
        with pytest.raises(FileNotFoundError, match=typo[-1]):
            tokenize_dataset(typo, smol)
    assert len(tokenize_dataset(["docs", "A sentence about a.txt"], smol)) == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("README.md", None),
        ("notes.txt", "notes.txt is a document"),
        ("test.jsonl", "test.jsonl is named as another split"),
        ("rows.xlsx", "rows.xlsx is of an unknown kind"),
        ("c.jsonl", r"row 4 \(docs/c.jsonl, line 1\)"),
    ],
)
def test_every_file_of_a_folder_is_accounted_for(name, cause, smol):  # noqa: F811
    write_files(**{"a.jsonl": LINES, "b.csv": COMMAS, name: '{"title": "x"}'})
    if cause is None:
        assert tokenize_dataset("docs", smol).to_list() == tokenize_dataset(CLEAN * 2, smol).to_list()
        return
    with pytest.raises(ValueError, match=cause):
        tokenize_dataset("docs", smol)
