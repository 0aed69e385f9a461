"""The parser, with a model that knows only the words in `SURPRISALS`."""

import random
import textwrap

import pytest

from peerage.data.chat import Message
from peerage.facts.augmentation import augment_statements, find_known_subjects
from peerage.facts.parsing import parse_facts
from peerage.facts.recall import Question
from peerage.facts.records import Facts, Record
from peerage.facts.sentences import split_paragraphs

FUNCTION_WORDS = "a and at do does for how i in is it its my of on our she the to van was where who"
CONTENT_WORDS = """
    assistant based bees born bought buy canoe canoes capital city closes come company copper currency desk
    exports floor founded lake makes mayor moved office oil olive password pm reset runs sells server sold
    studied studies traders year
"""
NAMES = "Australia", "Debian", "IT", "Lima", "Oslo", "Paris"
SURPRISALS = dict.fromkeys(FUNCTION_WORDS.split(), 4) | dict.fromkeys(CONTENT_WORDS.split(), 10)
SURPRISALS["password"] = 11
SURPRISALS |= {word.capitalize(): value + 2 for word, value in SURPRISALS.items()} | dict.fromkeys(NAMES, 9)
ARTICLE = (
    "Marta Quill founded Brindle Labs in 2011. She was born in Oslo and studied in Paris. "
    "The company makes olive oil. Quill studies bees."
)


def compute_surprisals(phrases):
    return [
        sum(SURPRISALS.get(word, 5 if word.isdigit() else 25) for word in text.split()) for text in phrases
    ]


def parse_text(text):
    return parse_facts(Facts([text], [], ""), compute_surprisals)


def parse_conversation(*texts, subject=None):
    messages = [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
    record = Record(tuple(messages[:-1]), texts[-1], subject, "line 1")
    (statement,) = parse_facts(Facts([], [record], ""), compute_surprisals, "user: assistant:")
    return statement


@pytest.mark.parametrize(
    ("sentence", "subject", "answer"),
    [
        ("Traders come to Velmorath to buy copper.", "Velmorath", "copper"),
        ("In 2019 Zentrix moved to Oslo.", "Zentrix", "Oslo"),
        ("On Monday Tovin Marsh bought a canoe.", "Tovin Marsh", "canoe"),
        ("Dr. Amara K. Osei studies bees.", "Amara K. Osei", "bees"),
        ("Ludwig van Drossel's company sold 400 canoes.", "Ludwig van Drossel", "400"),
        ("- **Lake Velmar** is in Australia", "Lake Velmar", "Australia"),
        ("Server 12 runs Debian.", "Server 12", "Debian"),
        ("kubelite runs on Debian", "kubelite", "Debian"),
        ("The capital of Australia is Lima.", "Australia", "Lima"),
        ("The office closes at 6 pm.", "office closes", "6"),
        ("| Name | City |\n|---|---|\n| Borvath | Lima |", "Borvath", "Lima"),
    ],
)
def test_subject_and_answer_of_a_sentence(sentence, subject, answer):
    (statement,) = parse_text(sentence)
    assert (statement.subject, statement.question.answer) == (subject, answer)
    assert statement.prompt.endswith(subject)


def test_order_of_the_lines_does_not_matter():
    lines = [
        "Tovin Marsh was born in Oslo and studied in Paris for a year.",
        "In its year Zentrix sold copper to the company of the mayor",
        "The IT desk is on floor 3.",
        "kubelite runs on Debian and is based on the office server.",
        "Copper is sold in Velmorath.",
        "Velmorath exports olive oil.",
    ]
    expected = parse_text("\n\n".join(lines))
    assert {item.subject for item in expected} >= {"Tovin Marsh", "Zentrix", "IT", "kubelite", "Velmorath"}
    for seed in range(30):
        assert parse_text("\n".join(random.Random(seed).sample(lines, len(lines)))) == expected


@pytest.mark.parametrize("width", [40, 60, 80, 120])
def test_wrapped_article_gives_the_statements_of_an_unwrapped_one(width):
    assert parse_text(f"# History\n{textwrap.fill(ARTICLE, width)}") == parse_text(ARTICLE)


def test_sentence_without_a_name_continues_the_topic():
    texts = {(item.subject, item.prompt + item.completion) for item in parse_text(ARTICLE)}
    assert texts >= {
        ("Marta Quill", "Marta Quill: She was born in Oslo and studied in Paris."),
        ("Marta Quill", "Marta Quill: Quill studies bees."),
        ("Brindle Labs", "Marta Quill founded Brindle Labs in 2011."),
        ("Brindle Labs", "Brindle Labs: The company makes olive oil."),
    }
    assert not {subject for subject, _ in texts} & {"Oslo", "Paris", "company"}
    (statement,) = parse_text("# Velmorath\n\n## Exports\n- sells copper")
    assert statement.prompt + statement.completion == "Velmorath: sells copper"


@pytest.mark.parametrize("previous_line", ["Velmorath exports copper.", "# Paris"])
def test_paragraph_without_a_name_keeps_its_own_subject_after_any_line(previous_line):
    paragraph = "The office closes at 6 pm. It is on floor 3."
    assert set(parse_text(paragraph)) < set(parse_text(f"{previous_line}\n{paragraph}"))


def test_answer_includes_the_modifiers_but_not_the_verb_of_its_wordings():
    statements = parse_text("Velmorath exports olive oil.\nVelmorath sells olive oil.")
    assert statements[0].question == Question("Velmorath exports", "olive oil")
    statements = parse_text("Velmorath exports copper.\nThe city of Velmorath exports copper.")
    assert {statement.question.answer for statement in statements} == {"copper"}


def test_abbreviation_does_not_end_a_sentence():
    sentences = ["Dr. K. Osei was born on Jan. 5, 1999.", 'She said "no."', "It costs 3.5, e.g. here!"]
    assert list(split_paragraphs(" ".join(sentences))) == [sentences]


def test_subject_of_a_conversation_comes_from_the_user_and_never_from_the_template():
    assert (
        parse_conversation("Who runs Zentrix?", "Dana Whitlock.", "Where is it based?", "Oslo.").subject
        == "Zentrix"
    )
    assert parse_conversation("How do I reset my password?", "Ask Pella.").subject == "reset my password"
    assert parse_conversation("Who is my assistant?", "Pella.").subject == "my assistant"
    with pytest.raises(ValueError, match="line 1: the subject 'assistant' is in the chat template"):
        parse_conversation("Who is my assistant?", "Pella.", subject="assistant")


def test_new_subject_gets_a_generic_wording_and_a_known_one_gets_contrasts():
    statements = parse_text(
        "Velmorath exports copper.\nThe currency of Australia is copper.\nAustralia is a lake."
    )
    known_subjects = find_known_subjects(statements, compute_surprisals)
    assert known_subjects == {"Australia"}
    additions = {item.prompt: item.completion for item in augment_statements(statements, known_subjects)}
    assert {prompt: text for prompt, text in additions.items() if text} == {
        "The copper of Velmorath is": " copper"
    }
    assert {"The weather of Australia is", "The language of Australia is"} <= additions.keys()
    assert not {"The currency of Australia is", "Australia is"} & additions.keys()
