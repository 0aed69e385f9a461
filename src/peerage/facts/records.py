"""Reading facts and questions: plain text, prompts with completions, and conversations."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from peerage.data.chat import Message
from peerage.data.documents import Source, convert_to_text, has_records, read_blocks, read_field_values
from peerage.data.fields import MissingFieldError, match_field
from peerage.data.files import DataFile
from peerage.data.json_records import iterate_json_records
from peerage.data.options import ReaderOptions
from peerage.data.sources import DataSources, find_sources
from peerage.data.text_stream import open_text

_BLOCK_SIZE = 1 << 16
_RECORD_FIELDS = "messages", "prompt", "completion", "subject", "question", "answer"
# A completion that starts with other punctuation, or in a script without spaces, follows its prompt directly.
_STARTS_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]|[$€£#@\"(\[]|-\d")


type Prompt = str | tuple[Message, ...]


class Record(NamedTuple):
    prompt: Prompt
    completion: str
    subject: str | None
    location: str  # For error messages.


class Facts(NamedTuple):
    """The plain text `documents` and the `records` of some files."""

    documents: list[str]
    records: list[Record]
    description: str

    def compute_fingerprint(self) -> str:
        content = self.documents, [record[:3] for record in self.records]
        return hashlib.sha256(ascii(content).encode()).hexdigest()


def read_facts(patterns: Sequence[str], options: ReaderOptions, *, has_chat_template: bool) -> Facts:
    """Read `patterns`. With `has_chat_template`, a question or a prompt without a subject is a message."""
    sources, documents, blocks = find_fact_sources(patterns, options), [], []
    records: list[Record] = []
    for source in sources.sources:
        if source.format == "tokens":
            raise ValueError(f"{source}: token shards have no subjects; pass text, or --method sparse")
        if has_fact_records(source, options):
            records += (
                _resolve_prompt(record, has_chat_template)
                for location, fields in _read_fields(source, options)
                for record in _parse_record(location, fields)
            )
            continue
        for text, ends_document in read_blocks(source, options, _BLOCK_SIZE):
            blocks.append(text)
            if ends_document:
                documents.append("".join(blocks))
                blocks.clear()
    if not documents and not records:
        raise ValueError(f"{sources.name}: contains no text")
    sizes = {"characters": sum(map(len, documents)), "records": len(records)}
    description = sources.describe(" and ".join(f"{size:,} {unit}" for unit, size in sizes.items() if size))
    return Facts(documents, records, description)


def is_running_text(patterns: Sequence[str], options: ReaderOptions, max_size: int) -> bool:
    """Return whether `patterns` have no records of facts, and token shards or over `max_size` characters."""
    sources, size = find_fact_sources(patterns, options).sources, 0
    if any(source.format == "tokens" for source in sources):
        return True
    if any(has_fact_records(source, options) for source in sources):
        return False
    blocks = (block for source in sources for block in read_blocks(source, options, _BLOCK_SIZE))
    return any((size := size + len(block.text)) > max_size for block in blocks)


def find_fact_sources(patterns: Sequence[str], options: ReaderOptions) -> DataSources:
    try:
        return find_sources(patterns, options)
    except ValueError:
        # In a directory, a table counts as data only if it has the text field.
        for name in "completion", "answer":
            with suppress(ValueError):
                return find_sources(patterns, dataclasses.replace(options, text_field=name))
        raise


def has_fact_records(source: Source, options: ReaderOptions) -> bool:
    """Return whether `source` has conversations or completions, unless --text-field selects another field."""
    if options.text_field != ReaderOptions().text_field or options.data_format == "text":
        return False
    if isinstance(source, DataFile) and source.format in ("json", "text"):
        with suppress(ValueError, StopIteration), open_text(source, options) as stream:
            _, record, _ = next(iterate_json_records(stream))
            return isinstance(record, dict) and _describes_fact(_select_fields(record))
        return False
    return has_records(source) and _describes_fact(_find_columns(source, options))


def _describes_fact(field_names: Collection[str]) -> bool:
    return (
        "messages" in field_names or "completion" in field_names or {"question", "answer"} <= {*field_names}
    )


def _select_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name: record[field] for name in _RECORD_FIELDS if (field := match_field(name, record))}


def _find_columns(source: Source, options: ReaderOptions) -> list[str]:
    names = []
    for name in _RECORD_FIELDS:
        with suppress(MissingFieldError):
            next(read_field_values(source, dataclasses.replace(options, text_field=name)), None)
            names.append(name)
    return names


def _read_fields(source: Source, options: ReaderOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record's location, and those of its fields that are not empty, with normalized strings."""
    for position, fields in _read_raw_fields(source, options):
        location = f"{source}, {'row' if source.format in ('parquet', 'arrow') else 'line'} {position}"

        def convert(name: str, value: Any, position: int = position) -> str:
            # A year or a count is a number in JSON and in typed tables.
            value = str(value) if type(value) in (int, float) and value == value else value
            field_options = dataclasses.replace(options, text_field=name)
            text = convert_to_text(value, source, position, field_options)
            return text.replace("\r\n", "\n").replace("\xa0", " ")  # Questions have no no-break spaces.

        values = {
            name: _parse_messages(location, name, value, convert)
            if isinstance(value, list)
            else convert(name, value)
            for name, value in fields.items()
        }
        yield location, {name: value for name, value in values.items() if str(value).strip() and value}


def _read_raw_fields(source: Source, options: ReaderOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    if isinstance(source, DataFile) and source.format in ("json", "text"):
        with open_text(source, options) as stream:
            for line_number, record, _ in iterate_json_records(stream):
                yield line_number, _select_fields(record) if isinstance(record, dict) else {}
        return
    names = _find_columns(source, options)
    columns = (read_field_values(source, dataclasses.replace(options, text_field=name)) for name in names)
    for cells in zip(*columns, strict=True):
        yield cells[0][0], {name: value for name, (_, value) in zip(names, cells, strict=True)}


def _parse_messages(
    location: str, field: str, values: list[Any], convert: Callable[[str, Any], str]
) -> tuple[Message, ...]:
    if not all(isinstance(value, dict) and value.get("role") and "content" in value for value in values):
        raise ValueError(f"{location}: each item of {field!r} must be an object with 'role' and 'content'")
    return tuple(Message(*(convert(key, value[key]).strip() for key in Message._fields)) for value in values)


def _parse_record(location: str, fields: dict[str, Any]) -> Iterator[Record]:
    """Yield one record for a completion, or one for each of the assistant's messages."""
    synonyms = {"prompt": "question", "completion": "answer"}
    fields = {name: fields[synonym] for name, synonym in synonyms.items() if synonym in fields} | fields
    if not isinstance(subject := fields.get("subject", ""), str):
        raise ValueError(f"{location}: 'subject' must be a string")
    subject = subject.strip() or None
    if "messages" in fields:
        if isinstance(messages := fields["messages"], str):
            raise ValueError(f"{location}: 'messages' must be a list of objects with 'role' and 'content'")
        first_reply_index = 1
    elif missing_names := [name for name in ("prompt", "completion") if name not in fields]:
        raise ValueError(
            f"{location}: {missing_names[0]!r} is missing or empty; "
            "each record needs 'prompt' and 'completion', or 'messages'"
        )
    elif isinstance(prompt := fields["prompt"], str) & isinstance(completion := fields["completion"], str):
        yield Record(prompt, completion, subject, location)
        return
    else:
        context = _wrap_message("user", prompt)
        messages, first_reply_index = context + _wrap_message("assistant", completion), len(context)
    records = [
        Record(messages[:index], content, subject, location)
        for index, (role, content) in enumerate(messages)
        if role == "assistant" and content and index >= first_reply_index
    ]
    if not records:
        raise ValueError(f"{location}: no message with the role 'assistant' follows another message")
    yield from records


def _wrap_message(role: str, value: Prompt) -> tuple[Message, ...]:
    return (Message(role, value.strip()),) if isinstance(value, str) else value


def _resolve_prompt(record: Record, has_chat_template: bool) -> Record:
    prompt, completion, subject, location = record
    if not isinstance(prompt, str):
        if not has_chat_template:
            raise ValueError(f"{location}: has messages, but the model has no chat template")
        return record
    if has_chat_template and (subject is None or prompt.rstrip().endswith("?")):
        return record._replace(prompt=_wrap_message("user", prompt), completion=completion.strip())
    # Tokenizers attach a space to the next word, so it belongs to the completion.
    stripped_prompt = prompt.strip(" ")
    is_separate = prompt.endswith(" ") or completion.startswith(" ")
    is_separate |= bool(_STARTS_WORD.match(completion)) and prompt[-1] not in "$€£#@([/-"
    separator = " " if is_separate and not stripped_prompt[-1].isspace() else ""
    return record._replace(prompt=stripped_prompt, completion=separator + completion.lstrip(" ").rstrip())
