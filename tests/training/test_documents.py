"""Finding data files and reading the documents in them."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerage.data.documents import _split_document
from peerage.data.splits import TextDataset

DOCUMENTS = ["  one\n\ntwo", "trois é 四"]
JSON_LINES = "".join(json.dumps({"id": 1, "body": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS)
ENCODERS = {
    "utf8": lambda text: text.encode(),
    "byte_order_mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank_lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no_final_newline": lambda text: text.rstrip().encode(),
}


def read_texts(*paths):
    return [block.text for block in TextDataset([str(path) for path in paths], "body").iterate_blocks()]


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("file_name", ["a.txt", "a.TXT.GZ", "a.jsonl", "a.JSONL", "a.jsonl.gz"])
def test_documents_are_independent_of_compression_bom_and_line_endings(tmp_path, file_name, encoder):
    is_plain_text = "txt" in file_name.lower()
    data = ENCODERS[encoder](DOCUMENTS[0] + "\n" if is_plain_text else JSON_LINES)
    (tmp_path / file_name).write_bytes(gzip.compress(data) if "gz" in file_name.lower() else data)
    expected = DOCUMENTS[:1] if is_plain_text else DOCUMENTS
    assert read_texts(tmp_path / file_name) == read_texts(tmp_path) == expected


def test_each_parquet_row_is_a_document(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "body": DOCUMENTS}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "*.parquet") == DOCUMENTS


@pytest.mark.parametrize(
    ("file_name", "data", "message"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b"\xef\xbb\xbf\n\n", "contains no text"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "truncated or invalid gzip file"),
        ("a.jsonl", b'{"body": "x"}\n\n{"body": ', "line 3: expected one JSON object"),
        ("a.jsonl", b'{"text": "x"}', "line 1: no field 'body' among .'text'."),
        ("a.jsonl", b'{"body": null}', "contains no text in the field 'body'"),
        ("a.jsonl", b'{"body": 1}', "line 1: field 'body' must be a string, not int"),
        ("a.jsonl", b'{"body": "\\ud800"}', "line 1: field 'body' contains an unpaired Unicode surrogate"),
        ("a.jsonl", b"[1]", "line 1: expected a JSON object"),
        ("a.parquet", b"PAR1", "not a readable Parquet file"),
    ],
)
def test_an_invalid_file_error_names_the_file_and_the_cause(tmp_path, file_name, data, message):
    (tmp_path / file_name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{file_name}.*{message}"):
        read_texts(tmp_path / file_name)


def test_a_directory_yields_each_text_file_once_and_reports_skipped_files(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "cycle").symlink_to(tmp_path)
    files = {"sub/b.py": "b", "a.md": "a", "photo.png": "x", ".env.txt": "x", "empty.txt": ""}
    for file_name, text in files.items():
        (tmp_path / file_name).write_text(text)
    assert read_texts(tmp_path, tmp_path / "a.md") == ["a", "b"]
    description = TextDataset([str(tmp_path)], "").describe()
    for expected in "skipped 3", "photo.png", ".env", "empty.txt":
        assert expected in description


@given(document=st.text("ab \n", max_size=60), block_size=st.integers(2, 9), read_size=st.integers(1, 9))
def test_blocks_concatenate_to_the_document_for_any_read_size(document, block_size, read_size):
    blocks = list(_split_document([document], block_size))
    chunks = [document[start : start + read_size] for start in range(0, len(document), read_size)]
    assert list(_split_document(chunks, block_size)) == blocks
    assert "".join(block.text for block in blocks).strip() == document.strip()
    assert all(len(block.text) <= block_size for block in blocks)
