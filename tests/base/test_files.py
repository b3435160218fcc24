"""Text reads as it did in the release, whose way of decoding is the reference here."""

import codecs
import re

import pytest

import npusim
from npusim.base.files import read_lines

ACCENTED = bytes(range(128, 256)).decode("cp1252", "ignore")
WORDS = [*ACCENTED, "", "é è ü ß", "“x”", "Ã©", "卷积", "Ж", "😀", "+AGE-", "~{ab~}", "\x1b[0m"]
TEXTS = [
    "a{}",
    "{}b\x1a",
    "name,m,n,k\r\nr{}seau,1,2,3\r\n",
    'name = "caf{}"\r',
    '<?xml encoding="koi8-r"?>\n# coding: gbk {}\n',
    "fc,16,16,16\n" * 500 + "x{},1,2,3\n",
]
SAVED = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with a mark": (codecs.BOM_UTF8, "utf-8"),
    "utf-8 with two marks": (codecs.BOM_UTF8 * 2, "utf-8"),
    "utf-16-le": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "cp1252": (b"", "cp1252"),
    "cp1252 after a mark": (codecs.BOM_UTF8, "cp1252"),
}


def released(data):
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError:
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return re.split(r"\r*\n|\r", text.lstrip("\ufeff").rstrip("\x1a"))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_lines(tmp_path / "file", 2**24)

    return read


@pytest.mark.parametrize("way", SAVED)
def test_each_encoding_reads_as_it_did(read, way):
    mark, encoding = SAVED[way]
    samples = [text.format(word) for text in TEXTS for word in WORDS]
    for sample in [*samples, "fc,16,16,16\n" * 100_000 + "é"]:
        data = mark + sample.encode(encoding, "ignore")
        assert read(data) == released(data)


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
