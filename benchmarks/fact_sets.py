"""Generated facts about invented names. `TOWNS` is for tuning, and `PEOPLE` for the reported figures."""

import random
import string
from collections.abc import Callable
from typing import NamedTuple

SYLLABLES = [start + end for start in "bdfgklmnprstvz" for end in ("a", "el", "in", "or", "u", "ath", "esk")]


class Relation(NamedTuple):
    answers: str  # Separated by commas.
    training_templates: list[str]
    test_templates: list[str]
    training_question: str
    test_question: str


class Statement(NamedTuple):
    subject: str
    prompt: str
    completion: str


class Domain(NamedTuple):
    relations: list[Relation]
    draw_name: Callable[[random.Random], str]


class Fact(NamedTuple):
    subject: str
    relation: Relation
    answer: str

    def format(self, templates: list[str]) -> list[Statement]:
        return [Statement(self.subject, text.format(self.subject), f" {self.answer}") for text in templates]


def draw_word(rng: random.Random, syllable_count: int) -> str:
    return "".join(rng.sample(SYLLABLES, syllable_count)).capitalize()


def draw_person_name(rng: random.Random) -> str:
    """Many people share a first name."""
    first_names = "Anna Boris Clara David Elena Felix Greta Hugo Irene Jonas Karin Leon Mira Nils Olga Pavel"
    return f"{rng.choice(first_names.split())} {draw_word(rng, rng.choice((2, 3)))}"


TOWNS = Domain(
    [
        Relation(
            "France,Spain,Italy,Cuba,Poland,Norway,Greece,Egypt,Kenya,India,Japan,Peru,New Zealand,Sri Lanka",
            ["The town of {} is in", "{} is a small town in", "To visit {}, travel to", "Maps show {} in"],
            [
                "The town of {} is located in",
                "We spent a week in {}, a town in",
                "{} lies in the country of",
                "You will find {} in",
            ],
            "Which country is {} in?",
            "In what country can I find {}?",
        ),
        Relation(
            "wool,salt,copper,timber,cheese,glass,coffee,silk,iron,honey,paper,wine,olive oil,saffron",
            ["{} exports", "{} is famous for its", "Traders come to {} to buy", "The people of {} sell"],
            [
                "The town of {} is known for its",
                "The main product of {} is",
                "{} is a major producer of",
                "Ships leave {} loaded with",
            ],
            "What does {} export?",
            "What is the main product of {}?",
        ),
        Relation(
            "lion,bear,wolf,horse,swan,fox,bull,goat,dragon,salmon,falcon,beaver,pelican,black cat",
            [
                "The flag of {} shows a",
                "The emblem of {} is a",
                "{} has as its mascot a",
                "The seal of {} bears a",
            ],
            [
                "The symbol of {} is a",
                "The banner of {} depicts a",
                "The coat of arms of {} features a",
                "{} is represented by a",
            ],
            "Which animal is on the flag of {}?",
            "What animal is the symbol of {}?",
        ),
        Relation(
            "1204,1388,1452,1519,1587,1633,1671,1702,1746,1795,1821,1847,1866,1903",
            [
                "{} was founded in",
                "{} dates from",
                "Settlers established {} in",
                "The history of {} begins in",
            ],
            [
                "{} was first settled in",
                "The founding year of {} is",
                "{} has existed since",
                "They built {} in the year",
            ],
            "When was {} founded?",
            "In which year was {} established?",
        ),
        Relation(
            "football,tennis,hockey,cricket,rugby,golf,baseball,chess,boxing,volleyball,rowing,water polo",
            [
                "The favorite sport in {} is",
                "People in {} love to play",
                "{} hosts a tournament of",
                "Fans in {} watch",
            ],
            [
                "The most popular game in {} is",
                "{} has a strong team in",
                "Children in {} grow up playing",
                "Athletes from {} excel at",
            ],
            "Which sport is popular in {}?",
            "What game do people in {} play?",
        ),
        Relation(
            "red,blue,green,yellow,white,black,orange,purple,pink,gray,brown,turquoise",
            [
                "The houses of {} are painted",
                "The official color of {} is",
                "In {}, all doors are",
                "Guards in {} dress in",
            ],
            [
                "The color of {} is",
                "{} paints its buildings",
                "The walls in {} are colored",
                "The traditional hue of {} is",
            ],
            "What is the color of {}?",
            "How are the houses of {} painted?",
        ),
        Relation(
            "Tom Harker,Susan Bell,Omar Reyes,Ida Lund,Peter Voss,Nina Okafor,Carl Dunn,Rosa Marin,Ken Abe",
            ["The mayor of {} is", "{} is governed by", "Voters in {} elected", "{} is led by Mayor"],
            [
                "The leader of {} is",
                "{} is run by",
                "The current mayor of {} is called",
                "The council of {} is headed by",
            ],
            "Who is the mayor of {}?",
            "Who governs {}?",
        ),
    ],
    lambda rng: draw_word(rng, 3),
)

PEOPLE = Domain(
    [
        Relation(
            "piano,violin,cello,flute,guitar,trumpet,harp,drums,organ,clarinet,"
            "trombone,banjo,oboe,double bass",
            [
                "{} plays the",
                "The instrument of {} is the",
                "On stage, {} performs on the",
                "As a child, {} learned the",
            ],
            [
                "{} is a master of the",
                "Every evening, {} practices the",
                "In the orchestra, {} is on the",
                "{} gives lessons on the",
            ],
            "Which instrument does {} play?",
            "What is the musical instrument of {}?",
        ),
        Relation(
            "Oslo,Lisbon,Cairo,Dublin,Vienna,Toronto,Sydney,Naples,Boston,Prague,Lima,"
            "Mumbai,Cape Town,San Diego",
            ["{} was born in", "The birthplace of {} is", "{} is a native of", "{} grew up in the city of"],
            [
                "The home town of {} is",
                "{} originally comes from",
                "{} spent a childhood in",
                "The city where {} was born is",
            ],
            "Where was {} born?",
            "What city does {} come from?",
        ),
        Relation(
            "nurse,lawyer,baker,pilot,teacher,dentist,farmer,chemist,tailor,banker,"
            "plumber,librarian,taxi driver",
            [
                "{} works as a",
                "By profession, {} is a",
                "{} earns a living as a",
                "The company hired {} as a",
            ],
            [
                "{} is employed as a",
                "{} has a job as a",
                "The occupation of {} is that of a",
                "{} trained to become a",
            ],
            "What is the profession of {}?",
            "What does {} do for a living?",
        ),
        Relation(
            "Dutch,Polish,Korean,Arabic,Finnish,Greek,Hindi,Turkish,Danish,Hebrew,Thai,Czech,Swahili,Tagalog",
            ["{} speaks", "The native language of {} is", "{} writes letters in", "At home, {} talks in"],
            [
                "{} is fluent in",
                "The mother tongue of {} is",
                "{} reads books written in",
                "With friends, {} converses in",
            ],
            "Which language does {} speak?",
            "What is the native language of {}?",
        ),
    ],
    draw_person_name,
)


def generate_facts(domain: Domain, fact_count: int, seed: int) -> list[Fact]:
    """Return one fact for each relation of each subject. A longer list starts with every shorter one."""
    rng, facts = random.Random(seed), {}
    while len(facts) < fact_count:
        subject = domain.draw_name(rng)
        for index, relation in enumerate(domain.relations):
            facts[subject, index] = Fact(subject, relation, rng.choice(relation.answers.split(",")))
    return list(facts.values())[:fact_count]


def format_statements(facts: list[Fact], wording_count: int | None = None) -> list[Statement]:
    """Return the training statements, grouped by fact as people write them."""
    return [item for fact in facts for item in fact.format(fact.relation.training_templates[:wording_count])]


def format_test_statements(facts: list[Fact]) -> list[Statement]:
    return [item for fact in facts for item in fact.format(fact.relation.test_templates)]


def generate_similar_prompts(facts: list[Fact], seed: int) -> list[str]:
    """Return each fact's first test prompt, about a name that differs slightly and has no fact."""
    rng, subjects, prompts = random.Random(seed), {fact.subject for fact in facts}, []
    for fact in facts:
        name = fact.subject
        while name in subjects:
            first_words, _, last_word = fact.subject.rpartition(" ")
            index = rng.randrange(1, len(last_word))
            misspelled = last_word[:index] + rng.choice(string.ascii_lowercase) + last_word[index + 1 :]
            candidates = [
                f"{first_words} {misspelled}",
                f"{first_words} {last_word}{rng.choice(SYLLABLES)}",
                f"{first_words} {draw_word(rng, 1)}{last_word.lower()}",
                f"{draw_person_name(rng).split()[0]} {last_word}" if first_words else fact.subject[:-1],
            ]
            name = rng.choice(candidates).strip()
        prompts.append(fact.relation.test_templates[0].format(name))
    return prompts
