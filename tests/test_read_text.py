"""Encodings, JSON and atomic writing."""

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumodel.errors import InputError
from gpumodel.readers import text
from gpumodel.readers.saved import write_atomic
from gpumodel.readers.text import decode, parse_json, read_bytes, read_json

FUZZ = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_encoding_gives_the_same_text(encoding, newline):
    clean = "gpu,notes\nRTX 4090,Zürich 1.600 €\n"
    assert decode(clean.replace("\n", newline).encode(encoding), "f") == clean


@pytest.mark.parametrize(
    "clean", ['bus_gb_s;m\n"\u22122,5";""\n7;\n', "gpu,notes\n4×4090,显卡\n", " 45%|██▌  | 45/99\n" * 50]
)
def test_utf_8_is_never_taken_for_another_encoding(clean):
    assert decode(clean.encode(), "f") == clean


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\xff\xfea\0b", "no mark".encode("utf-16-le")])
def test_binary_or_damaged_data_is_refused(data):
    with pytest.raises(InputError, match=r"^f: not a text file"):
        decode(data, "f")


def test_paths_that_cannot_be_read(tmp_path):
    for path, message in [(tmp_path / "no", "no such file"), (tmp_path, "a folder"), ("a\0\nb", "cannot be read")]:
        with pytest.raises(InputError, match=message) as refusal:
            read_bytes(path)
        assert "\n" not in str(refusal.value)


def test_a_large_file_is_refused(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 100 MB"):
        read_bytes(tmp_path / "big")
    with pytest.raises(InputError, match="limit of 10 MB"):
        read_json(tmp_path / "big")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{"n_layer": 12, "eps": 1e-5}', encoding=encoding)
    assert read_json(tmp_path / "config.json") == {"n_layer": 12, "eps": 1e-5}


BAD_JSON = {
    '{"a": NaN}': "'NaN' is not a finite",
    '{"a": -Infinity}': "not a finite",
    '{"a": 1e999}': "not a finite",
    '{"a": ' + "9" * 5000 + "}": "40 digits",
    '{"a": 1, "a": 2}': "'a' is given twice",
    '{"a":\n}': "line 2, column 1",
    "": "not valid JSON",
    "[1]": "not a JSON object",
    "[" * 100_000: "32 levels",
    '{"a":' * 33 + "1" + "}" * 33: "32 levels",
}


@pytest.mark.parametrize(("source", "message"), BAD_JSON.items(), ids=range(len(BAD_JSON)))
def test_bad_json_is_refused(source, message):
    with pytest.raises(InputError, match=f"^f: .*{message}"):
        parse_json(source, "f")


def test_json_at_the_nesting_limit_is_read():
    source = '{"a":' * 32 + '"[[["' + "}" * 32
    assert parse_json(source, "f") == json.loads(source)


def test_writing_keeps_permissions_and_links(tmp_path):
    (tmp_path / "plain").write_text("")
    write_atomic(tmp_path / "new", "é\n")
    assert (tmp_path / "new").read_bytes() == "é\n".encode()
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    if os.name == "posix":
        (tmp_path / "new").chmod(0o600)
        (tmp_path / "link").symlink_to("new")
        write_atomic(tmp_path / "link", "again")
        assert (tmp_path / "new").read_text() == "again"
        assert (tmp_path / "new").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    write_atomic(tmp_path / "rig.json", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_atomic(tmp_path / "rig.json", "new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"rig.json": "old"}


@pytest.mark.parametrize("name", ["", "missing/rig.json", "a\0b"])
def test_an_unwritable_path_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be written"):
        write_atomic(tmp_path / name, "x")


@FUZZ
@given(st.binary() | st.text('{}[]":,01e.-aN \\u').map(lambda inside: f'{{"a":{inside}}}'.encode()))
def test_any_bytes_give_an_object_or_a_refusal(data):
    try:
        assert isinstance(parse_json(decode(data, "f"), "f"), dict)
    except InputError as refusal:
        assert len(str(refusal).splitlines()) == 1
