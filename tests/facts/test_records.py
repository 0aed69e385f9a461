import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from peerage.data.chat import Message
from peerage.data.options import ReaderOptions
from peerage.facts.records import is_running_text, read_facts

RECORDS = [
    {"subject": "Velmorath", "prompt": "Velmorath exports", "completion": " café, roasted"},
    {"subject": "Dunesk", "prompt": "Dunesk was founded in", "completion": " 1847"},
]
EXPECTED = [(record["prompt"], record["completion"], record["subject"]) for record in RECORDS]
JSON_LINES = "\n".join(map(json.dumps, RECORDS))
CSV = 'Subject,Prompt,Completion\r\nVelmorath,Velmorath exports,"café, roasted"\r\n'
CSV += "Dunesk,Dunesk was founded in ,1847\r\n"
QUESTION, ANSWER = {"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Oslo."}


def read_records(path, has_chat_template=False):
    facts = read_facts([str(path)], ReaderOptions(), has_chat_template=has_chat_template)
    assert not facts.documents
    return [record[:3] for record in facts.records]


def write_records(directory, *records):
    (path := directory / "facts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("facts.jsonl", JSON_LINES.encode()),
        ("facts.txt", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("facts.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("facts.json", json.dumps([RECORDS[0], RECORDS[1] | {"completion": 1847}], indent=2).encode()),
        ("facts.tsv", CSV.replace(",", "\t").replace("\t ", ", ").replace("h e", "h\xa0e").encode()),
        ("facts.csv", CSV.encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_records_from_a_file_and_a_directory(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_records(tmp_path / name) == read_records(tmp_path) == EXPECTED


def test_parquet_has_records_and_messages(tmp_path):
    for rows, expected in (
        (RECORDS, EXPECTED),
        ([{"messages": [QUESTION, ANSWER]}], [((Message("user", "Where?"),), "Oslo.", None)]),
    ):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "facts.parquet")
        assert read_records(tmp_path / "facts.parquet", has_chat_template=True) == expected


def test_each_reply_of_a_conversation_is_a_record(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    messages = [system, QUESTION, ANSWER, QUESTION, ANSWER | {"content": "Lima."}]
    path = write_records(
        tmp_path,
        {"messages": messages},
        {"prompt": messages[:4], "completion": messages[4:]},
        {"prompt": "Where?", "completion": " Oslo."},
    )
    context = tuple(Message(**message) for message in messages)
    assert [record[:2] for record in read_records(path, has_chat_template=True)] == [
        (context[:2], "Oslo."),
        (context[:4], "Lima."),
        (context[:4], "Lima."),
        (context[1:2], "Oslo."),
    ]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("a is", "b", "a is b"),
        ("a is ", " b", "a is b"),
        ("a", ", b", "a, b"),
        ("a:\n", "b", "a:\nb"),
        ("鳥は", "青", "鳥は青"),
    ],
)
def test_one_space_separates_a_prompt_from_a_word(tmp_path, prompt, completion, expected):
    ((prompt, completion, _),) = read_records(
        write_records(tmp_path, {"prompt": prompt, "completion": completion})
    )
    assert prompt + completion == expected
    assert not prompt.endswith(" ")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "completion": " "}, "'completion' is missing or empty"),
        ({"completion": "a"}, "'prompt' is missing or empty"),
        ({"prompt": "a", "completion": {"b": 1}}, "'completion' must be a string, not dict"),
        ({"messages": [QUESTION]}, "no message with the role 'assistant'"),
        ({"messages": ["Where?"]}, "must be an object with 'role' and 'content'"),
        ({"messages": [QUESTION, ANSWER]}, "the model has no chat template"),
    ],
)
def test_invalid_record_is_rejected_with_its_line(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"facts.jsonl, line 2: .*{message}"):
        read_records(write_records(tmp_path, RECORDS[0], record))


def test_only_long_plain_text_is_running_text(tmp_path):
    (text_path := tmp_path / "facts.txt").write_text("a" * 20)
    assert is_running_text([str(text_path)], ReaderOptions(), 19)
    assert not is_running_text([str(text_path)], ReaderOptions(), 20)
    assert not is_running_text([str(write_records(tmp_path, *RECORDS))], ReaderOptions(), 19)
