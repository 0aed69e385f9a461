"""Each input format gives the same documents as clean JSON Lines."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tracemalloc
import zipfile

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerage.data import json_records
from peerage.data.corpus import TrainingData, open_dataset
from peerage.data.files import DataFile
from peerage.data.options import CorpusOptions, ReaderOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DOCUMENTS = ['  café, "one";\n\ntwo\tcells', "007", "NA", '"quoted" | trois\rlines', "x" * 140_000]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = pyarrow.Table.from_pylist(RECORDS)


def format_csv(records=RECORDS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([records[0], *(record.values() for record in records)])
    return buffer.getvalue()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def serialize_table(write_table):
    buffer = io.BytesIO()
    write_table(TABLE, buffer)
    return buffer.getvalue()


def write_arrow_stream(table, buffer):
    with pyarrow.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)


def open_path(path, split="train", **options):
    return open_dataset([str(path)], ReaderOptions(**options), split)


def read_documents(path, split="train", **options):
    blocks = open_path(path, split, **options).iterate_blocks()
    return "".join(block.text + "\0" * block.ends_document for block in blocks).split("\0")[:-1]


FILES = {
    "a.csv": format_csv(),
    "excel.CSV": "\ufeffsep=;\r\n" + format_csv(delimiter=";") + ";\r\n",
    "titled.csv": "Report,\n,\n" + format_csv(quoting=csv.QUOTE_ALL).replace('"text"', '" Text "'),
    "one_column.csv": format_csv([{"text": text} for text in DOCUMENTS], delimiter=";"),
    "a.tsv": format_csv(delimiter="\t"),
    "a.csv.gz": gzip.compress(format_csv().encode()),
    "a.jsonlines": JSON_LINES,
    "a.jsonl-00001-of-00004": JSON_LINES,
    "part-00000": JSON_LINES,
    "records.txt": JSON_LINES,
    "compact.json": json.dumps(RECORDS, separators=(",", ":")),
    "indented.json": json.dumps(RECORDS, indent=2),
    "c4-train.00000-of-01024.json.gz": gzip.compress(JSON_LINES.encode()),
    "a.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": zstd.compress(JSON_LINES.encode()),
    "a.zip": create_zip({"data": JSON_LINES, "__MACOSX/._data": "\0"}),
    "several.zip": create_zip(
        {"d/2.csv": format_csv(RECORDS[2:]), "d/1.json": json.dumps(RECORDS[:2]), "README.md": "About"}
    ),
    "a.parquet": serialize_table(pyarrow.parquet.write_table),
    "file.arrow": serialize_table(pyarrow.feather.write_feather),
    "stream.arrow": serialize_table(write_arrow_stream),
}


@pytest.mark.parametrize("file_name", FILES)
def test_a_file_and_its_directory_give_the_documents(tmp_path, file_name):
    write_files(tmp_path, {file_name: FILES[file_name], "README.md": "About", "package.json": '{"a": 1}'})
    assert read_documents(tmp_path / file_name) == read_documents(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("file_name", ["a.csv", "a.jsonlines", "part-00000"])
def test_an_encoding_error_names_the_option_that_fixes_it(tmp_path, file_name, encoding):
    write_files(tmp_path, {file_name: FILES[file_name].encode(encoding)})
    with pytest.raises(ValueError, match=r"line \d: not UTF-8 .*--encoding\b"):
        open_path(tmp_path / file_name)
    assert read_documents(tmp_path / file_name, encoding=encoding) == DOCUMENTS


@pytest.mark.parametrize(("errors", "expected"), [("replace", "one \ufffd two"), ("ignore", "one  two")])
@pytest.mark.parametrize(
    ("file_name", "data"),
    [("a.txt", b"one \xff two"), ("a.txt", b"one \0 two"), ("a.jsonl", rb'{"text": "one \ud800 two"}')],
)
def test_encoding_errors_repairs_an_invalid_character(tmp_path, file_name, data, errors, expected):
    write_files(tmp_path, {file_name: data})
    with pytest.raises(ValueError, match="--encoding-errors replace"):
        open_path(tmp_path / file_name)
    assert read_documents(tmp_path / file_name, encoding_errors=errors) == [expected]


@pytest.mark.parametrize(
    ("file_name", "data", "options", "message"),
    [
        ("a.txt", "some text".encode("utf-16"), {"encoding_errors": "ignore"}, "indicate UTF-16"),
        ("a.txt", b"odd", {"encoding": "utf-16-le"}, "not UTF-16-LE text"),
        ("a.txt", b"text", {"encoding": "base64"}, "--encoding base64 is not a text encoding"),
        ("a.csv", "id,body\n1,x\n", {}, r"line 1 .*no field 'text' among \['id', 'body'\]"),
        ("a.csv", "type,body\ntext,x\n", {}, r"no field 'text' among \['type', 'body'\]"),
        ("a.csv", "text,text\n1,x\n", {}, "2 columns are named 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,x, y\n', {}, "line 4: .*has 3 cells, but the header has 2"),
        ("a.csv", "text,id\nx\ny,1\n", {}, "line 2: .*has 1 cells"),
        ("a.csv", 'id,text\n1,"x\n2,y\n', {}, "line 2: .*unexpected end of data"),
        ("a.csv", "id,text\n", {}, "contains no text in the field 'text'"),
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n', {}, "line 2: .*--data-format unquoted-tsv"),
        ("a.json", '[{"text": "x"},\n{"text": "y"}', {}, "line 2: .*no closing bracket"),
        ("a.json", '[{"text": "x"},\n{"text": ["y"]}]', {}, "line 2: .*must be a string, not list"),
        ("a.json", '{"data": [{"text": "x"}]}', {}, r"no field 'text' among \['data'\]"),
        ("a.0001", '{"body": "x"}\n{"body": "y"}', {}, r"no field 'text' among \['body'\]"),
        ("a.xlsx", FILES["a.zip"], {"encoding_errors": "replace"}, "not supported; .*convert it to CSV"),
        ("a.tar.gz", gzip.compress(bytes(512)), {}, r"\.tar files are not supported; extract it"),
        ("a.arrow", FILES["stream.arrow"][:-99], {}, "not a readable Arrow file"),
        ("a.jsonl.bz2", FILES["a.jsonl.bz2"][:-9], {}, "truncated or invalid bzip2 file"),
        ("a.jsonl.xz", b"not compressed with xz", {}, "truncated or invalid xz file"),
        ("a.jsonl.zst", FILES["a.jsonl.zst"][:-9], {}, "truncated or invalid zstd file"),
        ("a.zip", FILES["a.zip"][:-9], {}, "truncated or invalid ZIP file"),
        ("a.zip", FILES["a.zip"][:99] + b"?" + FILES["a.zip"][100:], {}, "truncated or invalid ZIP file"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_an_invalid_file_error_names_the_cause(tmp_path, file_name, data, options, message):
    write_files(tmp_path, {file_name: data})
    with pytest.raises(ValueError, match=message):
        open_path(tmp_path / file_name, **options)


@pytest.mark.parametrize(
    ("file_name", "data", "data_format", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n', "unquoted-tsv", ['"Hi," I said']),
        ("a.dat", 'id, text\n1, "x, y"\n', "csv", ["x, y"]),
        ("a.csv", "id,text\n1,x", "text", ["id,text\n1,x"]),
        ("a.json", '["x", null, "y"]', "auto", ["x", "y"]),
        ("a.txt", '{"text": "x"}\nis an example.', "auto", ['{"text": "x"}\nis an example.']),
        ("a.log", "[1] started\n", "auto", ["[1] started"]),
    ],
)
def test_data_format_selects_the_reader(tmp_path, file_name, data, data_format, expected):
    write_files(tmp_path, {file_name: data})
    assert read_documents(tmp_path / file_name, data_format=data_format) == expected


def test_records_without_text_are_skipped_and_counted(tmp_path):
    records = [{"id": 1, "text": text} for text in (None, "x", " ")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    write_files(
        tmp_path,
        {"b.json": json.dumps([{"id": 1}, *records, {"text": float("nan")}]), "c.csv": format_csv(records)},
    )
    assert read_documents(tmp_path) == ["x"] * 3
    assert "skipped 8 record(s)" in open_path(tmp_path).describe()


JSON_VALUES = st.none() | st.booleans() | st.floats() | st.text() | st.lists(st.integers())


@given(
    records=st.lists(st.fixed_dictionaries({"other": JSON_VALUES, "text": st.text()}), max_size=4),
    indent=st.sampled_from([None, 1]),
    read_size=st.integers(1, 9),
)
def test_a_json_array_is_read_for_any_buffer_size(tmp_path, monkeypatch, records, indent, read_size):
    monkeypatch.setattr(json_records, "READ_SIZE", read_size)
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    values = json_records.read_json_values(DataFile(tmp_path / "a.json"), ReaderOptions())
    assert [text for _, text in values] == [record["text"] for record in records]


@pytest.mark.parametrize("file_name", ["a.json.gz", "a.csv.gz"])
def test_memory_does_not_grow_with_the_file(tmp_path, file_name):
    records = [{"id": 1, "text": "word " * 2000}] * 2000
    text = json.dumps(records) if "json" in file_name else format_csv(records)
    write_files(tmp_path, {file_name: gzip.compress(text.encode(), 1)})
    tracemalloc.start()
    try:
        assert open_path(tmp_path / file_name).character_count == 2000 * 9999
        assert tracemalloc.get_traced_memory()[1] < len(text) / 3
    finally:
        tracemalloc.stop()


def test_a_repository_gives_its_source_files_and_not_its_configs_or_arrays(tmp_path):
    texts = {"README.md": "readme", "main.py": "code" * 50_000}
    others = {"package.json": "{}", "results.csv": "a,b\n1,2", "x_train.npy": "?", "old.zip": FILES["a.zip"]}
    pyarrow.feather.write_feather(TABLE.select(["id"]), tmp_path / "results.feather")
    write_files(tmp_path, texts | others | {"notes.txt": "notes", "weights_1.bin": "?"})
    assert read_documents(tmp_path) == ["readme", texts["main.py"], "notes"]
    assert "results.csv (no field 'text')" in open_path(tmp_path).describe()


@pytest.mark.parametrize("file_name", ["a.csv", "compact.json", "c4-train.00000-of-01024.json.gz"])
def test_a_dataset_without_the_text_field_is_an_error_and_not_replaced_by_its_readme(tmp_path, file_name):
    write_files(tmp_path, {file_name: FILES[file_name], "README.md": "About"})
    with pytest.raises(ValueError, match=r"no field 'body' among \['id', 'text'\]"):
        open_path(tmp_path, text_field="body")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": format_csv(), "b.csv": format_csv().encode("utf-16")}, r"b\.csv, line 1: not UTF-8"),
        ({"a.json": JSON_LINES, "b.json": JSON_LINES[1:].lstrip('"')}, r"b\.json, line 1: expected"),
    ],
)
def test_a_malformed_shard_in_a_directory_is_an_error_and_not_skipped(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        open_path(tmp_path)


NOTES = "Collected in May. " * 100
BODY_RECORDS = [{"id": index, "body": "A sentence of the corpus."} for index in range(40)]
BODY_CSV = format_csv(BODY_RECORDS)
BODY_JSON_LINES = "".join(json.dumps(record) + "\n" for record in BODY_RECORDS)
NO_FIELD = r".*no field 'text' among \['id', 'body'\]; select one with --text-field"
SKIPPED = ".*may be the dataset, but is skipped"


@pytest.mark.parametrize("container", ["directory", "glob", "archive"])
@pytest.mark.parametrize(
    ("file_name", "data", "message"),
    [
        ("a.csv", BODY_CSV, NO_FIELD),
        ("sub/a.tsv.gz", gzip.compress(format_csv(BODY_RECORDS, delimiter="\t").encode()), NO_FIELD),
        ("a.json", json.dumps(BODY_RECORDS), NO_FIELD),
        ("part-00000", BODY_JSON_LINES, NO_FIELD),
        ("wrapped.json", json.dumps({"data": BODY_RECORDS}), r".*no field 'text' among \['data'\]"),
        ("columns.json", json.dumps({"text": {"0": NOTES}}), ".*must be a string, not dict"),
        ("utf16.csv", BODY_CSV.replace("body", "text").encode("utf-16"), ".*pass its --encoding"),
        ("truncated.json", json.dumps({"text": NOTES})[:-9], ".*expected one JSON object"),
        ("strings.json", json.dumps([NOTES]), SKIPPED),
        ("records.export", BODY_JSON_LINES * 2, SKIPPED),
        ("a.xlsx", bytes(9000), SKIPPED),
        ("tokens.bin", bytes(9000), SKIPPED),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_skipped_dataset_is_an_error_and_not_replaced_by_notes(
    tmp_path, container, file_name, data, message
):
    files = {file_name: data, "README.md": "About", "notes.txt": NOTES, "prepare.py": "import csv"}
    write_files(tmp_path, {"a.zip": create_zip(files)})
    write_files(tmp_path / "corpus", files)
    path = tmp_path / {"directory": "corpus", "glob": "corp*", "archive": "a.zip"}[container]
    with pytest.raises(ValueError, match=rf"{file_name}{message}.*notes\.txt.*--data-format text"):
        open_path(path)
    assert read_documents(path, data_format="text") == ["About", NOTES.strip(), "import csv"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": NOTES, "a.zip": create_zip({"b.csv": BODY_CSV})}, rf"a\.zip/b\.csv{NO_FIELD}"),
        ({"notes.txt": NOTES, "a.zip": FILES["several.zip"]}, rf"2\.csv{SKIPPED}; to read it, extract it"),
        ({"a.zip": create_zip({"notes.txt": NOTES, "b.csv": BODY_CSV})}, rf"b\.csv{NO_FIELD}"),
        ({"README.md": "About", "corpus.en": NOTES}, rf"corpus\.en{SKIPPED}; to read it, pass its path"),
        ({"prepare.py": "import csv", "a.csv": BODY_CSV}, rf"a\.csv{NO_FIELD}"),
        ({"tokens.bin": bytes(8), "a.csv": BODY_CSV}, rf"a\.csv{NO_FIELD}.*glob such as .*\*\.bin"),
        ({"README.md": NOTES * 99, "a.csv": BODY_CSV}, rf"a\.csv{NO_FIELD}"),
        ({"a.jsonl": '{"text": "x"}', "b.csv": BODY_CSV}, rf"b\.csv{NO_FIELD}.*glob such as .*\*\.jsonl"),
        ({"part-1.csv": format_csv(), "part-2.csv": BODY_CSV}, rf"part-2\.csv{NO_FIELD}"),
        ({"train/a.csv": BODY_CSV, "val/a.csv": format_csv()}, rf"train/a\.csv{NO_FIELD}"),
        ({"notes.txt": NOTES, "a.feather": FILES["file.arrow"].replace(b"text", b"body")}, NO_FIELD),
    ],
)
def test_a_skipped_dataset_is_an_error_beside_other_data(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(ValueError, match=message):
        open_path(tmp_path)


@pytest.mark.parametrize(
    ("texts", "others"),
    [
        ({"main.js": NOTES}, {"package-lock.json": json.dumps({"packages": BODY_RECORDS * 9})}),
        ({"main.py": NOTES}, {"examples.csv": BODY_CSV, "model.bin": bytes(9000), "logo.png": bytes(9000)}),
        ({"a.txt": NOTES}, {"results.csv": "step,loss\n" + "1,2.5\n" * 9000, "LICENSE": NOTES * 2}),
        ({"a.txt": NOTES * 9}, {"metadata.csv": BODY_CSV, "tokenizer.json": json.dumps({"vocab": NOTES})}),
        ({"a.txt": NOTES}, {"download.zip": create_zip({"a.txt": NOTES, "photo.png": bytes(9000)})}),
        ({"a.txt": NOTES * 60}, {"download.tar": bytes(200_000)}),
        ({"main.py": NOTES}, {"test_1.json": '{"text": null}', "test_2.json": '{"id": 1}'}),
        ({"README.md": NOTES}, {"package.json": '{"name": "a"}'}),
    ],
)
def test_auxiliary_files_are_skipped_without_an_error(tmp_path, texts, others):
    write_files(tmp_path, texts | others)
    assert read_documents(tmp_path) == [text.strip() for text in texts.values()]


def test_a_skipped_file_is_read_if_it_is_also_an_argument(tmp_path):
    write_files(tmp_path, {"notes.txt": "notes", "a.zip": FILES["a.zip"]})
    dataset = open_dataset([str(tmp_path), str(tmp_path / "a.zip")], ReaderOptions())
    assert dataset.character_count == len("".join(["notes", *DOCUMENTS]))


def test_a_saved_dataset_gives_one_split_and_no_cache_files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    texts = {"train": DOCUMENTS, "validation": ["held out"], "test": ["final"]}
    splits = {name: datasets.Dataset.from_dict({"text": values}) for name, values in texts.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path).map(lambda record: {"text": "mapped"})
    assert any(tmp_path.glob("train/cache-*.arrow"))
    assert read_documents(tmp_path) == read_documents(tmp_path / "train") == DOCUMENTS
    assert read_documents(tmp_path, "validation") == ["held out"]
    assert read_documents(tmp_path / "test") == read_documents(f"hf:{tmp_path}::test") == ["final"]


@pytest.mark.parametrize(
    ("patterns", "validation_patterns"),
    [(("corpus/train.jsonl", "corpus/val.jsonl"), ("corpus/val.jsonl",)), (("corpus/**",), ())],
    ids=["shell expansion", "recursive glob"],
)
def test_validation_files_are_not_trained_on(tmp_path, monkeypatch, patterns, validation_patterns):
    write_files(tmp_path / "corpus", {"train.jsonl": '{"text": "a"}', "val.jsonl": '{"text": "b"}'})
    monkeypatch.chdir(tmp_path)
    data = TrainingData(CorpusOptions(data=patterns, validation_data=validation_patterns))
    assert [[block.text for block in dataset.iterate_blocks()] for dataset in data.datasets] == [["a"], ["b"]]


DATASET_CARD = """---
configs:
- {config_name: en, data_files: [{split: train, path: a.jsonl}, {split: validation, path: b.jsonl}]}
- {config_name: fr, data_files: [{split: train, path: b.jsonl}]}
---
"""


def test_a_hugging_face_dataset_is_selected_by_name_config_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files = {"README.md": DATASET_CARD, "a.jsonl": JSON_LINES, "b.jsonl": '{"id": 1, "text": "b"}\n'}
    write_files(tmp_path / "corpus", files)
    name = f"hf:{tmp_path / 'corpus'}"
    assert read_documents(f"{name}:en") == DOCUMENTS
    assert read_documents(f"{name}:en:train[1:3]") == DOCUMENTS[1:3]
    assert read_documents(f"{name}:en", "validation") == read_documents(f"{name}:fr") == ["b"]
    for suffix, message in ("", r"\['en', 'fr'\]"), (":fr:test", r"\['train'\]"):
        with pytest.raises(ValueError, match=message):
            open_path(name + suffix)
    with pytest.raises(FileNotFoundError, match="pass hf:owner/corpus"):
        open_path("owner/corpus")
