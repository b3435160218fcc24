import codecs
import os

import pytest

import npusim
from npusim.base.files import read_lines, replacing, write_text

WESTERN = [*bytes(range(128, 256)).decode("cp1252", "ignore"), "é è ü ß", "“x”", "+AGE-", "~{ab~}"]
SAVED = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with a mark": (codecs.BOM_UTF8, "utf-8"),
    "utf-8 with two marks": (codecs.BOM_UTF8 * 2, "utf-8"),
    "utf-16-le": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "cp1252": (b"", "cp1252"),
    "cp1252 after a mark": (codecs.BOM_UTF8, "cp1252"),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_lines(tmp_path / "file", 2**24)

    return read


@pytest.mark.parametrize("way", SAVED)
def test_each_encoding_gives_the_text_that_was_saved(read, way):
    mark, encoding = SAVED[way]
    for word in WESTERN if encoding == "cp1252" else [*WESTERN, "Ã©", "卷积", "Ж", "😀"]:
        lines = ['<?xml encoding="koi8-r"?>', *["fc,16,16,16"] * 500, f"r{word}seau"]
        assert read(mark + "\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize("data", [b"a\r\nb", b"a\rb", b"a\r\r\nb", b"a\nb\x1a"])
def test_any_line_ending_will_do(read, data):
    assert read(data) == ["a", "b"]


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8])
def test_an_empty_file_has_one_empty_line(read, data):
    assert read(data) == [""]


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "cp850"])
def test_a_comment_in_another_code_page_leaves_the_settings_readable(read, encoding):
    comment = "# 、亖 ü\n".encode(encoding, "ignore")
    assert read(comment + b"l1.size = 1MiB")[1:] == ["l1.size = 1MiB"]


@pytest.mark.parametrize("data", [b"a\nb\0\xff\x81", "a\nb".encode("utf-16-le")])
def test_what_is_not_text_is_refused(read, data):
    with pytest.raises(npusim.Error, match=r"line \d: this is not text; save it as UTF-8"):
        read(data)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_then(tmp_path, mode):
    path = tmp_path / "file"
    write_text(path, "old")
    os.chmod(path, mode)
    with replacing(path) as temporary:
        temporary.write_text("new")
        assert temporary.stat().st_mode & 0o777 == 0o600
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)
