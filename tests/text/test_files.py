import json

import pytest

from ntransformer.errors import InputError
from ntransformer.text.files import read_lines, read_prompt, read_template, read_text

TEXT = "Héllo 日本語 🦙\n\n  second line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_same_as_the_clean_file(tmp_path, encoding, newline):
    path = tmp_path / "プロンプト 1.txt"
    path.write_bytes((TEXT * 200).replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT * 200


SHORT = ["Hi", "?!", "£5", "ÀÉÎ", "Привет", "Hi 🦙", "\x1b[31mred\x1b[0m", "½ + ¼", "नमस्ते दुनिया"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_short_and_odd_texts(tmp_path, caplog, encoding):
    for text in [*SHORT, '<meta charset="windows-1252"> é']:
        (tmp_path / "file").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "file") == text
    assert not caplog.text


@pytest.mark.parametrize("lead", ["", "plain " * 2000])
@pytest.mark.parametrize("text", ["café", "Où est l’hôtel ? Ça coûte 5 €.", "Grüße aus Köln"])
def test_windows_1252_is_read_with_a_warning(tmp_path, caplog, lead, text):
    (tmp_path / "file").write_bytes((lead + text).encode("cp1252"))
    assert read_text(tmp_path / "file") == lead + text
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_first_bytes_may_end_inside_a_character(tmp_path, encoding):
    for shift in range(4):
        lines = ["a" * shift + "🦙" * 20] * 200
        (tmp_path / "file").write_bytes("\n".join(lines).encode(encoding))
        assert list(read_lines(tmp_path / "file")) == lines


def test_a_line_that_is_not_utf8_changes_no_other(tmp_path):
    line = '{"prompt": "Un café, s’il vous plaît"}'
    data = [line.encode(), line.encode("cp1252"), b'{"prompt": "\x81"}', line.encode()]
    for count in (2, 4):
        (tmp_path / "file").write_bytes(b"\r\n".join(data[:count]))
        expected = [line, line, '{"prompt": "\udc81"}', line]
        assert list(read_lines(tmp_path / "file")) == expected[:count]


def test_an_empty_file_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "empty").touch()
    assert read_text("~/empty") == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Say: Привет, как дела?".encode("cp1251"), "not valid UTF-8 at byte 5"),
        ("ab".encode("utf-16")[:-1], "binary"),
        (b"GGUF\3\0\0\0" + bytes(64), "binary"),
    ],
)
def test_a_file_that_is_not_text(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no file"), (".", "folder"), ("x" * 300, "Cannot read")]
)
def test_a_path_that_cannot_be_read(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name)


@pytest.mark.parametrize(("before", "after"), [("", ""), ("", "\r\n"), ("\n \n", "\n\t\n\n")])
def test_blank_lines_around_a_prompt_are_dropped(tmp_path, before, after):
    (tmp_path / "file").write_text(f"{before}  def f():\n\n  return {after}")
    assert read_prompt(tmp_path / "file") == "  def f():\n\n  return "


JINJA = '{"role": {{ messages[0].role | tojson }}, "é": 1}\n'


@pytest.mark.parametrize(
    "text",
    [
        JINJA,
        json.dumps({"bos_token": "<s>", "chat_template": JINJA}, indent=2),
        json.dumps({"chat_template": [{"name": "default", "template": JINJA}]}),
    ],
)
def test_a_template_is_found_in_hugging_faces_files_too(tmp_path, text):
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_template(tmp_path / "file") == JINJA


@pytest.mark.parametrize("text", ["", "chatml", '{"a": "{{ b }}"}', '{"chat_template": [1]}'])
def test_a_file_that_holds_no_template(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="file holds no chat template"):
        read_template(tmp_path / "file")
