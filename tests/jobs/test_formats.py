"""CSV and plain text as inputs, CSV as the output, and the input's order."""

import csv
import io
import json
import unicodedata

import pytest

from ntransformer.errors import InputError, StorageError
from ntransformer.jobs.input_file import InputFile
from ntransformer.jobs.output_formats import as_text
from tests.jobs.test_batch import answers, output, prompts, records, run  # noqa: F401 - fixtures
from tests.server.live import HELLO

# ruff: noqa: F811

TABLE = [
    ["id", "prompt", "max_tokens", "temperature"],
    ["007", 'Où est "la gare"; à gauche, non ?', "3", "0.5"],
    ["b", "two\n\nlines", "", ""],
    ["c", "£5", "2", "1"],
]
REQUESTS = [
    {"id": "007", "prompt": TABLE[1][1], "max_tokens": 3, "temperature": 0.5},
    {"id": "b", "prompt": "two\n\nlines"},
    {"id": "c", "prompt": "£5", "max_tokens": 2, "temperature": 1},
]


def saved(rows=TABLE, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = list(file := InputFile(tmp_path / name))
        assert [row.number for row in rows] == list(range(1, file.rows + 1))
        return [row.fault or json.loads(row.text) for row in rows]

    return read


SAVED = {
    "clean": saved(),
    "a mark and CRLF": saved().replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": saved().replace("\n", "\r"),
    "UTF-16 with tabs": saved(delimiter="\t").encode("utf-16"),
    "Windows-1252": saved(delimiter=";").replace("0.5", "0,5").encode("cp1252"),
    "bars": saved(delimiter="|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "spaces": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header in words": saved([[" ID", "Prompt ", "Max Tokens", "TEMPERATURE"], *TABLE[1:]]),
    "blank rows": saved([*TABLE[:2], [], ["  "], *TABLE[2:], ["", "", "", ""], []]),
    "a title": "sep=;\nMy prompts, at last\n\n" + saved(delimiter=";"),
    "other columns": saved([["note", *reversed(row), ""] for row in TABLE]),
    "no last line end": saved().rstrip(),
    "separate accents": unicodedata.normalize("NFD", saved()),
    "other numbers": saved().replace(",3,0.5", ",3.0,5E-01"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, how):
    assert read(SAVED[how]) == REQUESTS


@pytest.mark.parametrize("name", ["in.CSV", "in.tsv", "in.txt", "in"])
def test_a_header_shows_a_table_under_any_name(read, name):
    assert read(SAVED["UTF-16 with tabs"], name) == read(saved(), name) == REQUESTS


def test_one_column_keeps_its_commas_and_a_cell_may_be_long(read):
    texts = ["a, b; c", "x" * 300_000]
    assert read("Prompt\n" + "\n".join(texts)) == [{"prompt": text} for text in texts]


def test_a_system_column_makes_chats(read):
    first, second = read("system,prompt\nBe brief.,Hi\n,Ho\n")
    assert [turn["content"] for turn in first["messages"]] == ["Be brief.", "Hi"]
    assert second == {"messages": [{"role": "user", "content": "Ho"}]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("Hello, you,4", "3 cells and the header 2"),
        (",4", "prompt is empty"),
        ("Hi,#N/A", "'#N/A', which is not a number"),
        ("Hi,1.000", "whole number"),
        ("Hi,2.5", "whole number"),
    ],
)
def test_a_doubtful_row_is_an_error_and_not_a_guess(read, row, words):
    bad, good = read(f"prompt,max_tokens\n{row}\nHo,1\n")
    assert words in bad and good == {"prompt": "Ho", "max_tokens": 1}


def test_plain_text_has_a_prompt_on_each_line(read, caplog):
    texts = ["Given a cue, prompt, and reply", '{"a": 1} is JSON?', "¿Qué?", "[1] é"]
    for first in range(2):
        content = "\r\n \r\n".join(f"{text} " for text in texts[first:])
        for data in (content.encode("utf-16"), unicodedata.normalize("NFD", content)):
            assert read(data, "in.txt") == [{"prompt": text} for text in texts[first:]]
    assert not caplog.text
    assert read("\n".join(texts).encode("cp1252"), "in.txt") == [{"prompt": t} for t in texts]
    assert read("a\nb\xa0c", "in.txt")[1] == {"prompt": "b\xa0c"}
    assert read("it\u2019s", "in.txt") == [{"prompt": "it\u2019s"}]
    windows, pasted, typeset = caplog.messages
    assert "Row 1 has curly quotes" in typeset
    assert "Windows-1252" in windows and "Row 2 has no-break spaces" in pasted


def test_a_json_prompts_last_space_stays_with_a_warning(read, caplog):
    rows = [{"prompt": 'a "b ', "id": "c"}, {"prompt": "d", "id": "e "}, {"prompt": 'f "g'}][::-1]
    assert read("\n".join(map(json.dumps, rows)), "in.jsonl") == rows
    assert [message[:27] for message in caplog.messages] == ["Row 3's prompt ends in a sp"]


@pytest.mark.parametrize("name", ["in.txt", "in.csv", "in"])
def test_json_lines_are_known_under_any_name(read, name):
    assert read('{"prompt": "a"}\n{"body": {}}\n', name) == [{"prompt": "a"}, {"body": {}}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.jsonl", "", "is empty"),
        ("in.txt", "\ufeff \r\n", "is empty"),
        ("in.jsonl", saved(), r"no request.*like CSV.*\.csv"),
        ("in.jsonl", "Hello\nthere\n", r"no request.*like plain text.*\.txt"),
        ("in.jsonl", '{"text": "a"}\n', 'no usable row.*needs a "prompt"'),
        ("in.csv", "id,question\n1,Why?\n", "no column named.*'id,question'"),
        ("in.csv", "id,prompt\n,\n", "a header and no rows"),
        ("in.csv", "id,prompt\n1,\n", "no usable row.*prompt is empty"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("in.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3 of .* quote"),
        ("in.txt", "Where is the station?\0\nName a colour.\n", "NUL"),
        ("in.XLSX", b"PK\3\4\x14\0\0\0", "Save the sheet as"),
        ("in.csv", b"PK\3\4\x14\0\0\0", "Save the sheet as"),
    ],
)
def test_a_file_with_no_usable_row_is_refused_first(run, output, name, content, words):
    with pytest.raises(InputError, match=words):
        run(content, name=name, path="no model is looked for")
    assert not output.exists()


def test_a_job_whose_every_row_fails_is_a_failure(run, output):
    for _ in range(2):
        with pytest.raises(InputError, match=r"No row .* Row 1: .*context"):
            run(prompts(2, prompt=[1] * 2000))
        assert len(records(output)) == 2


def test_every_format_gets_the_same_answers(run, tmp_path):
    texts = ["é a", "b, c"]
    inputs = {
        "in.jsonl": "\n".join(json.dumps({"prompt": t}, ensure_ascii=False) for t in texts),
        "in.csv": saved([["prompt"], *([text] for text in texts)]),
        "in.txt": "\n".join(texts),
    }
    inputs["mac.jsonl"] = unicodedata.normalize("NFD", inputs["in.jsonl"])
    chats = (json.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts)
    found = {}
    for chat, files in ((False, inputs), (True, inputs | {"chats.jsonl": "\n".join(chats)})):
        for name, content in files.items():
            run(
                content,
                out := tmp_path / f"{chat}-{name}.out",
                name=name,
                chat=chat,
                defaults={"max_tokens": 4},
            )
            assert answers(out) == found.setdefault(chat, answers(out))
    assert "text" in found[False]["row-2"][0] and "message" in found[True]["row-2"][0]


CHANGED = ["=1+1", "+1", "-x", "@a", "\t=1", "\r=1", " \n=1", "＝1", "'a", "007", "1e5", "1-2"]
CHANGED += ["3.10", "MARCH1", "12:30 PM", "50%", "$5", "(7)", "TRUE", "#N/A", "1" * 16]
KEPT = ["", "a=1", "row-1", "é 日本", "0", "42", "May", "3 apples", "e5", "batch_req_1_00e00000"]


def test_only_what_a_spreadsheet_would_change_is_marked_as_text():
    assert [as_text(cell) for cell in CHANGED] == [f"'{cell}" for cell in CHANGED]
    assert [as_text(cell) for cell in KEPT] == KEPT


def test_csv_holds_the_answers_of_json_lines(run, output, tmp_path):
    formula = {"logit_bias": [[ord("="), 100]], "max_tokens": 2}
    rows = [
        {"custom_id": "007", "prompt": '日本, "x"\r\n', "max_tokens": 9},
        {"custom_id": "=cmd", "prompt": "@a"} | formula,
        {"url": "/v1/responses", "body": {"input": HELLO} | formula},
        {"url": "/v1/messages", "body": {"messages": HELLO} | formula},
        {"messages": HELLO, "n": 2} | formula,
        {"custom_id": "\ud800", "prompt": "x" * 40_000},
    ]
    run(content := "\n".join(map(json.dumps, rows)))
    summary = run(content, sheet := tmp_path / "out.CSV", ordered=True)
    assert sheet.read_bytes().startswith(b"\xef\xbb\xbfrow,custom_id,prompt,text,")
    plain, guarded, response, message, several, failed = table(sheet)
    body = records(output)["007"]["response"]["body"]
    assert (plain["custom_id"], plain["prompt"]) == ("'007", rows[0]["prompt"])
    assert plain["text"].removeprefix("'") == body["choices"][0]["text"]
    assert int(plain["prompt_tokens"]) == body["usage"]["prompt_tokens"]
    assert [guarded[key] for key in ("custom_id", "prompt", "text")] == ["'=cmd", "'@a", "'=="]
    assert (
        response["text"] == message["text"] == "'==" and json.loads(several["text"]) == ["=="] * 2
    )
    assert response["prompt"] == message["prompt"] == several["prompt"] == HELLO[-1]["content"]
    assert "context" in failed["error"] and len(failed["prompt"]) < 32_768
    assert summary.failed_rows == run(content, sheet).failed_rows == 1


def test_csv_resumes_from_a_cut_at_any_byte(run, tmp_path, monkeypatch):
    content = prompts(2, prompt='"a",\r\n"é\n')
    run(content, sheet := tmp_path / "out.csv")
    whole, expected = sheet.read_bytes(), table(sheet)
    first_end = whole.index(b'"\r\n"2"') + 3

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("ntransformer.jobs.setup.Setup.survey", stop)
        for size in range(len(whole)):
            sheet.write_bytes(whole[:size] + bytes(size % 2 * 7))
            with pytest.raises(KeyboardInterrupt):
                run(content, sheet)
            kept = max(end for end in (0, whole.index(b"\n") + 1, first_end) if end <= size)
            assert sheet.read_bytes() == whole[:kept]
    for size in (2, first_end - 9, first_end + 19):
        sheet.write_bytes(whole[:size])
        assert run(content, sheet).resumed_rows == (size > first_end) and table(sheet) == expected


def test_a_row_is_redone_after_a_spreadsheet_has_taken_it_out(run, tmp_path):
    run(prompts(3), sheet := tmp_path / "out.csv")
    expected = table(sheet)
    kept = [list(expected[0]), *(row.values() for row in expected[:0:-1])]
    sheet.write_bytes(saved(kept, lineterminator="\r\n").encode())
    assert run(prompts(3), sheet, ordered=True).resumed_rows == 2 and table(sheet) == expected


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ours: saved().encode(),
        lambda ours: ours.replace(b",", b";"),
        lambda ours: ours.replace(b'"r0"', b'"r0', 1),
        lambda ours: ours + b"my notes",
    ],
)
def test_a_table_that_is_not_ours_is_left_alone(run, tmp_path, spoil):
    run(prompts(2), sheet := tmp_path / "out.csv")
    sheet.write_bytes(content := spoil(sheet.read_bytes()))
    with pytest.raises(InputError, match="not a result"):
        run(prompts(2), sheet)
    assert sheet.read_bytes() == content


def test_json_lines_that_were_begun_under_a_csv_name_go_on(run, output):
    run(prompts(2))
    sheet = output.rename(output.with_suffix(".csv"))
    assert run(prompts(3), sheet).resumed_rows == 2 and len(records(sheet)) == 3
    with pytest.raises(InputError, match=r"cannot write \.xlsx"):
        run(prompts(1), output.with_suffix(".xlsx"))


SLOWEST_FIRST = "".join(prompts(1, custom_id=n, max_tokens=5 - n) for n in range(4))


def test_ordering_keeps_every_line_and_the_files_link_and_mode(run, output, tmp_path):
    output.symlink_to(real := tmp_path / "real.jsonl")
    run(SLOWEST_FIRST)
    real.chmod(0o600)
    lines = real.read_bytes().splitlines()
    assert list(records(output)) == [3, 2, 1, 0]
    assert run(SLOWEST_FIRST, ordered=True).resumed_rows == 4
    assert real.read_bytes().splitlines() == lines[::-1] and real.stat().st_mode & 0o777 == 0o600
    assert output.is_symlink()


def test_a_failure_while_ordering_loses_nothing(run, output, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    run(SLOWEST_FIRST)
    before, files = output.read_bytes(), set(tmp_path.iterdir())
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(StorageError, match="No space"):
        run(SLOWEST_FIRST, ordered=True)
    assert output.read_bytes() == before and set(tmp_path.iterdir()) == files


def test_the_command_reads_a_table_and_names_a_bad_row(cli, path, tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt;max_tokens\na;5\nb;1\nc;many\n")
    flags = ("-m", path, "--device", "cpu", "--threads", 1, "--ordered", "--chat")
    _, lines = cli("batch", source, "-o", sheet := tmp_path / "out.csv", *flags)
    assert [row["prompt"] for row in table(sheet)] == ["a", "b", "c"]
    assert "Row 3: max_tokens is 'many'" in lines[-1]
