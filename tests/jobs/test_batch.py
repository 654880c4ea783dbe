import fcntl
import json
import os

import pytest

import ntransformer
from ntransformer.errors import InputError, StorageError
from ntransformer.jobs import local
from ntransformer.jobs.job import run_job
from ntransformer.jobs.setup import Setup
from ntransformer.options.loading import Options
from ntransformer.progress import silent
from tests.server.live import HELLO
from tests.support.tiny import write_tiny

ROWS = [{"prompt": "a"}, {"prompt": "b"}]


def prompts(count, **fields):
    rows = ({"custom_id": f"r{n}", "prompt": f"é {n}", "max_tokens": 4} for n in range(count))
    return "".join(json.dumps(row | fields, ensure_ascii=False) + "\n" for row in rows)


def records(output):
    """By custom_id, which must not repeat."""
    found = [json.loads(line) for line in output.read_text().splitlines()]
    assert len({record["custom_id"] for record in found}) == len(found)
    return {record["custom_id"]: record for record in found}


def answers(output):
    return {name: each["response"]["body"]["choices"] for name, each in records(output).items()}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(path, tmp_path, output):
    def run(content, output=output, progress=silent, path=path, *, name="in.jsonl", **how):
        source = tmp_path / name
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        loading = {
            "chat_template": None,
            "tokenizer_pre": None,
            "prompt_cache": how.pop("prompt_cache", None),
        }
        options = Options(device="cpu", threads=1)
        setup = Setup(
            model=str(path),
            options=options,
            parallel=None,
            loading=loading,
            defaults=how.pop("defaults", {}),
        )
        return run_job(source, output, setup, None, progress, **how)

    return run


def test_every_form_of_row_is_answered_and_bad_ones_do_not_stop_the_rest(run, output, path):
    fields = {"max_tokens": 6, "seed": 3}
    colours = {"type": "json_schema", "json_schema": {"schema": {"enum": ["red", "blue"]}}}
    rows = [
        {"custom_id": "chat", "url": "/v1/chat/completions", "body": {"messages": HELLO} | fields},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "a", "n": 2} | fields},
        {"prompt": "a", "stream": True} | fields,
        {"id": 7, "messages": HELLO} | fields,
        {"custom_id": "json", "prompt": "a", "response_format": colours},
        {"custom_id": "long", "prompt": [1] * 2000},
        {"custom_id": "url", "url": "/v1/embeddings", "body": {"prompt": "a"}},
        {"custom_id": "\ud800"},
        [],
    ]
    summary = run("\n".join(map(json.dumps, rows)).encode() + b'\n{"prompt": "\x81"}\n{"prom')
    found = records(output)
    assert (summary.rows, summary.failed_rows, len(found)) == (11, 6, 11)
    choices = {n: r["response"]["body"]["choices"] for n, r in found.items() if not r["error"]}
    with ntransformer.load(path, device="cpu", threads=1) as model:
        text, reply = (each.text for each in model.generate_many(["a", HELLO], **fields))
    assert choices["chat"][0]["message"]["content"] == choices[7][0]["message"]["content"] == reply
    assert choices["text"][0]["text"] == choices["row-3"][0]["text"] == text
    assert len(choices["text"]) == 2 and json.loads(choices["json"][0]["text"]) in ("red", "blue")
    assert found["long"]["error"]["code"] == "context_length_exceeded"
    assert "not valid JSON" in found["row-11"]["error"]["message"]


@pytest.mark.parametrize("family", ["qwen3moe", "qwen35"])
def test_experts_and_recurrent_layers_answer_in_a_batch_as_alone(run, output, tmp_path, family):
    path = write_tiny(tmp_path / "model.gguf", family=family)
    texts = [f"{'#' * 70} {n}" for n in range(5)]
    rows = ({"prompt": text, "max_tokens": 3 + n, "seed": 1} for n, text in enumerate(texts))
    run("\n".join(map(json.dumps, rows)), path=path)
    with ntransformer.load(path, device="cpu", threads=1) as model:
        alone = [model.generate(t, max_tokens=3 + n, seed=1).text for n, t in enumerate(texts)]
    assert [choices[0]["text"] for _, choices in sorted(answers(output).items())] == alone


def test_a_run_of_bad_rows_is_written_as_it_is_read(run, monkeypatch):
    monkeypatch.setattr(local, "_MOST_HELD", 4)
    reports = []
    run("x\n" * 9 + prompts(2), progress=lambda *report: reports.append(report))
    assert [done for stage, done, _ in reports if stage == "batch"] == [0, 4, 8, 9, 11]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_blank_lines_change_nothing(run, output, tmp_path, encoding):
    run(prompts(3))
    content = ("\r\n" + prompts(3).replace("\n", "\r\n \r\n")).encode(encoding)
    run(content, other := tmp_path / "other.jsonl")
    assert answers(other) == answers(output)
    assert run(content).resumed_rows == 3


@pytest.mark.parametrize(("rows", "indent"), [(ROWS, None), (ROWS, 2), (ROWS[0], 2)])
def test_one_json_document_is_refused_before_anything_is_written(run, output, rows, indent):
    with pytest.raises(InputError, match=r"one JSON document.*jq"):
        run(json.dumps(rows, indent=indent))
    assert not output.exists()


def test_a_run_resumes_from_an_output_cut_anywhere(run, output):
    run(prompts(4))
    whole, expected = output.read_bytes(), answers(output)
    line = whole.index(b"\n") + 1
    for cut in (whole[:5], whole[: line - 1], whole[:line], whole[:-9], whole[:line] + bytes(99)):
        output.write_bytes(cut)
        assert run(prompts(4)).resumed_rows == cut.count(b"\n")
        assert answers(output) == expected
    assert run(prompts(6)).resumed_rows == 4 and len(records(output)) == 6


def test_a_row_is_redone_after_jq_has_taken_it_out(run, output):
    run(prompts(3))
    expected, kept = answers(output), output.read_text().splitlines()[1:]
    compact = (json.dumps(json.loads(line), separators=(",", ":")) for line in kept)
    output.write_text("\n" + "\n".join(compact) + "\n")
    assert run(prompts(3)).resumed_rows == 2
    output.write_text(output.read_text().lstrip())
    assert answers(output) == expected


def test_a_prompt_that_cannot_be_saved_fails_only_its_row(run, tmp_path, monkeypatch):
    monkeypatch.setattr("ntransformer.engine.saved_prompts.MOST_PROMPTS", 1)
    rows = ({"prompt": [token] * 20, "max_tokens": 1, "save_prompt": True} for token in (97, 98))
    content = "".join(json.dumps(row) + "\n" for row in rows) + prompts(2)
    summary = run(content, prompt_cache=tmp_path / "kv")
    assert (summary.rows, summary.failed_rows) == (4, 1)


@pytest.mark.parametrize("other", [prompts(2), prompts(3, seed=1)], ids=["shorter", "edited"])
def test_another_inputs_output_is_refused(run, output, other):
    run(prompts(3))
    before = output.read_bytes()
    with pytest.raises(InputError, match="answers another row"):
        run(other)
    assert output.read_bytes() == before


@pytest.mark.parametrize("content", [b"GGUF\3\0\0\0", b"notes", b'{"id": "batch_req_abc"}\n'])
def test_a_file_that_is_not_ours_is_left_alone(run, output, content):
    output.write_bytes(content)
    with pytest.raises(InputError, match="not a result"):
        run(prompts(1))
    assert output.read_bytes() == content


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_input_is_refused_as_the_output(run, output, tmp_path, link):
    (source := tmp_path / "in.jsonl").touch()
    if link:
        link(source, output)
    with pytest.raises(InputError, match="output is the input"):
        run(prompts(1), output if link else source)
    assert source.read_text() == prompts(1)


def test_a_missing_template_stops_the_job_and_spoils_no_row(run, output, tmp_path):
    bare = write_tiny(tmp_path / "bare.gguf", layers=1, metadata={"tokenizer.chat_template": None})
    with pytest.raises(InputError, match="--chat-template"):
        run(json.dumps({"messages": HELLO}), path=bare)
    assert not records(output)


def test_two_runs_cannot_share_an_output(run, output):
    with output.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="Another batch"):
            run(prompts(1))


def renamed_over(path, data):
    (other := path.with_suffix(".swap")).write_bytes(data)
    other.replace(path)


MEDDLING = {
    "saved": lambda path: renamed_over(path, path.read_bytes().splitlines(True)[0]),
    "saved in place": lambda path: path.write_bytes(path.read_bytes().splitlines(True)[0]),
    "cut within a line": lambda path: os.truncate(path, 30),
    "removed": lambda path: path.unlink(),
    "moved": lambda path: path.rename(path.with_suffix(".old")),
}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("how", MEDDLING)
def test_an_output_changed_in_mid_run_is_a_failure_that_resumes(run, output, how, last):
    content = "".join(prompts(1, custom_id=n, max_tokens=1 + n) for n in range(4))

    def meddle(stage, done, total):
        if (stage, done) == ("batch", 4 if last else 2):
            MEDDLING[how](output)

    with pytest.raises(StorageError, match="while the batch wrote to it"):
        run(content, progress=meddle)
    assert run(content).rows == len(records(output)) == 4


def test_an_input_changed_in_mid_run_is_not_called_done(run, tmp_path):
    def meddle(stage, done, total):
        if stage == "batch" and done:
            renamed_over(tmp_path / "in.jsonl", prompts(2, seed=1).encode())

    with pytest.raises(InputError, match="answers another row 1"):
        run(prompts(2), progress=meddle)


def test_a_full_disk_loses_no_finished_row(run, output, monkeypatch):
    def write(descriptor, data, real=os.write):
        real(descriptor, data[: len(data) // 2])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("ntransformer.jobs.results_file.os.write", write)
        run(prompts(5))
    assert run(prompts(5)).resumed_rows == 2 and len(records(output)) == 5


def test_the_command_takes_defaults_and_sums_up(cli, path, tmp_path, output):
    (source := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "a"}\nbad\n')
    flags = ("-m", path, "--device", "cpu", "--threads", 1, "-n", 9, "-t", 2, "--json")
    out, lines = cli("batch", source, "-o", output, *flags)
    assert json.loads(out)["new_tokens"] == 18
    assert lines[-2].startswith("Done: 3 rows") and "1 of the rows failed" in lines[-1]
    first, second = (records(output)[f"row-{n}"]["response"]["body"]["choices"] for n in (1, 2))
    assert first != second


def test_a_row_that_an_earlier_release_could_not_decode_stays_answered(run, output, monkeypatch):
    row = '{"prompt": "Où est la gare ? Ça coûte très cher.", "max_tokens": 1}\n'.encode("cp1252")
    row += b'{"prompt": "a", "max_tokens": 1}\n'
    with monkeypatch.context() as earlier:
        earlier.setattr("ntransformer.text.files._encoding", lambda data: "utf_8")
        assert run(row).failed_rows == 1
    before = output.read_bytes()
    assert run(row).failed_rows == 1 and output.read_bytes() == before


def test_a_row_may_be_in_any_dialect(run, output):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3},
        "/v1/responses": {"input": HELLO, "max_output_tokens": 3},
        "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    }
    same = {"logit_bias": [[65, 100]], "stream": True}
    rows = "\n".join(
        json.dumps({"custom_id": url, "url": url, "body": body | same})
        for url, body in bodies.items()
    )
    summary = run(rows)
    assert (summary.failed_rows, summary.new_tokens) == (0, 9)
    chat, response, message = (records(output)[url]["response"]["body"] for url in bodies)
    assert chat["choices"][0]["message"]["content"] == "AAA"
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == "AAA"
    assert run(rows).resumed_rows == 3
