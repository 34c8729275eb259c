"""Write the handbook of an invented research station, for trying `recipes synthesize`. No model can know its facts.

    python examples/make_handbook.py FOLDER

FOLDER/documents gets four Markdown files with 60 facts. FOLDER/questions.jsonl gets one question for each fact, such as
{"question": "Who runs the kitchen at Varnholt Station?", "answer": "Ines Okafor"}, to test a model with questions that
the writer of its train rows never saw. The scorer `has_answer` is for both those questions and the writer's.
"""

import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

FIRST_NAMES = "Ines Tobias Marit Kwame Yuki Dario Leila Anton Priya Callum Noor Emil Rosa Henrik Amara Felix"
LAST_NAMES = "Okafor Lindqvist Brandt Moreau Tanaka Silva Haddad Novak Rao Doyle Petrov Weiss Keller Osei Varga"
NAMES = "Petrel Juniper Marigold Halcyon Bramble Tamarack Osprey Cinder Larkspur Quill Sorrel Thistle Wren"
TOWNS = "Eldmouth Karsvik Dunmarrow Ormsund Pellwick Tarnby Brightholm Corrafell"
COLOURS = "orange purple green yellow blue red white grey"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
MONTHS = "January February March April June July August September October November"

# A file has sections, and a section has facts. A fact is a sentence, the kind of value that fills it, and a question.
HANDBOOK = {
    "The station": {
        "History": [
            ("Varnholt Station was founded in {}.", "year", "In which year did Varnholt Station open?"),
            ("Its first director was {}.", "person", "Who was the station's first director?"),
            ("The timber for the first hut came from {}.", "town", "Where was the first hut's timber from?"),
        ],
        "Buildings": [
            ("The main building is called {}.", "name", "What name does the main building have?"),
            ("The dormitory has {} beds.", "number", "How many beds are there in the dormitory?"),
            ("To be seen in fog, the boathouse is painted {}.", "colour", "Which colour does the boathouse have?"),
        ],
        "Power": [
            ("Most electricity comes from a wind turbine named {}.", "name", "What is the wind turbine called?"),
            ("The backup generator is tested every {}.", "day", "On which day do they test the backup generator?"),
            ("Report any power cut to the electrician, {}.", "person", "Who is the station's electrician?"),
        ],
        "Library": [
            ("You will find the library in room {}.", "code", "Which room is the library in?"),
            ("A book may be borrowed for {} days.", "number", "For how many days can I keep a library book?"),
            ("The librarian, {}, takes requests for new titles.", "person", "Who works as the librarian?"),
        ],
        "Workshop": [
            ("The workshop was built in {}.", "year", "In which year did they build the workshop?"),
            ("Its door opens with the code {}.", "code", "What is the door code of the workshop?"),
            ("Only {} may use the lathe.", "person", "Who is allowed to use the lathe?"),
        ],
    },
    "Daily life": {
        "Meals": [
            ("The kitchen is run by {}.", "person", "Who runs the kitchen at Varnholt Station?"),
            ("Fresh bread is baked every {}.", "day", "On which day is there fresh bread?"),
            ("The dining hall seats {} people.", "number", "How many people fit into the dining hall?"),
        ],
        "Laundry": [
            ("The washing machines are in room {}.", "code", "In which room can I find the washing machines?"),
            ("Bed linen is changed every {}.", "day", "On which day do we change the bed linen?"),
            ("Put dirty towels into the {} basket.", "colour", "What colour is the basket for dirty towels?"),
        ],
        "Mail": [
            ("All letters pass through the post office in {}.", "town", "Which town's post office handles letters?"),
            ("Outgoing mail is collected every {}.", "day", "On which day does the outgoing mail get collected?"),
            ("A parcel may weigh at most {} kilograms.", "number", "How many kilograms may a parcel weigh?"),
        ],
        "Free time": [
            ("The choir is led by {}.", "person", "Who leads the choir?"),
            ("The chess tournament takes place in {}.", "month", "In which month is the chess tournament?"),
            ("The station's cat, {}, is not to be fed at the table.", "name", "What is the cat's name?"),
        ],
        "Greenhouse": [
            ("The greenhouse was added in {}.", "year", "In which year did the station get its greenhouse?"),
            ("The gardener, {}, welcomes volunteers.", "person", "Who is the station's gardener?"),
            ("Tomatoes are harvested in {}.", "month", "In which month is the tomato harvest?"),
        ],
    },
    "Safety": {
        "Fire": [
            ("The fire warden is {}.", "person", "Who serves as the fire warden?"),
            ("The yearly fire drill is held in {}.", "month", "In which month does the fire drill take place?"),
            ("If you see smoke, call extension {}.", "code", "Which extension do I dial if I see smoke?"),
        ],
        "Medical care": [
            ("The station's doctor is {}.", "person", "Who is the doctor at Varnholt Station?"),
            ("First aid kits are kept in {} boxes.", "colour", "Which colour are the boxes of the first aid kits?"),
            ("Serious cases are flown to the hospital in {}.", "town", "In which town is the hospital?"),
        ],
        "Storms": [
            (
                "Outdoor work stops when the wind reaches {} knots.",
                "number",
                "At how many knots does outdoor work end?",
            ),
            ("A {} flag warns of a coming storm.", "colour", "What colour is the storm warning flag?"),
            ("The storm shelter is known as {}.", "name", "What is the storm shelter called?"),
        ],
        "Radio": [
            ("The emergency radio channel is {}.", "number", "Which radio channel is for emergencies?"),
            ("The station's call sign is {}.", "name", "Which call sign does the station use?"),
            ("Broken radios go to {} for repair.", "person", "Who repairs broken radios?"),
        ],
        "Diving": [
            ("Every dive must be approved by {}.", "person", "Who has to approve a dive?"),
            ("Nobody may dive deeper than {} metres.", "number", "How many metres deep may a diver go?"),
            ("Air tanks are inspected each {}.", "month", "In which month is the inspection of the air tanks?"),
        ],
    },
    "Field work": {
        "Boats": [
            ("The research boat is named {}.", "name", "What is the research boat called?"),
            ("Its skipper is {}.", "person", "Who is the skipper of the research boat?"),
            ("The boat spends the winter in the harbour of {}.", "town", "Where does the boat stay in winter?"),
        ],
        "Samples": [
            ("Water samples get {} labels.", "colour", "What colour are the labels on water samples?"),
            ("Soil samples are stored for {} weeks.", "number", "For how many weeks do we keep soil samples?"),
            ("Rock samples are sent to a laboratory in {}.", "town", "To which town do rock samples go?"),
        ],
        "Bird survey": [
            ("The bird survey began in {}.", "year", "In which year did the bird survey start?"),
            ("Nests are counted every {}.", "month", "In which month does the nest count happen?"),
            ("Report ringed birds to {}.", "person", "Whom should I tell about a ringed bird?"),
        ],
        "Weather records": [
            ("The weather mast is {} metres tall.", "number", "How many metres high is the weather mast?"),
            ("A weather balloon is launched every {}.", "day", "On which day does the weather balloon go up?"),
            ("All readings are saved on a server called {}.", "name", "Which server stores the weather readings?"),
        ],
        "Permits": [
            ("To camp overnight, fill in form {}.", "code", "Which form do I need for camping overnight?"),
            ("A drone permit is valid for {} days.", "number", "How many days does a drone permit last?"),
            ("Permits are issued by the district office in {}.", "town", "In which town are permits issued?"),
        ],
    },
}


def has_answer(parsed_completions: list[list[dict[str, str]]], reference: list[str]) -> list[bool]:
    """Return, for each answer, whether the reference stands in it. Unlike `exact_match`, this accepts a sentence."""
    return [
        bool(re.search(rf"\b{re.escape(expected)}\b", turns[-1]["content"], re.IGNORECASE))
        for turns, expected in zip(parsed_completions, reference, strict=True)
    ]


def unused_values(rng: random.Random) -> dict[str, Iterator[str]]:
    """Return the values of each kind in random order. None is used twice, so an answer belongs to one fact."""
    last_names = LAST_NAMES.split()
    people = zip(rng.sample(FIRST_NAMES.split(), len(last_names)), last_names, strict=True)
    values = {
        "person": [f"{first} {last}" for first, last in people],
        "name": NAMES.split(),
        "town": TOWNS.split(),
        "colour": COLOURS.split(),
        "day": DAYS.split(),
        "month": MONTHS.split(),
        "year": [str(year) for year in range(1950, 2010)],
        "number": [str(number) for number in range(12, 60)],
        "code": [str(number) for number in range(101, 1000)],
    }
    return {kind: iter(rng.sample(choices, len(choices))) for kind, choices in values.items()}


def main() -> None:
    folder = Path(sys.argv[1])
    (folder / "documents").mkdir(parents=True, exist_ok=True)
    values = unused_values(random.Random(0))

    questions = []
    for title, sections in HANDBOOK.items():
        paragraphs = [f"# Varnholt Station handbook: {title}"]
        for heading, facts in sections.items():
            sentences = []
            for sentence, kind, question in facts:
                answer = next(values[kind])
                sentences.append(sentence.format(answer))
                questions.append({"question": question, "answer": answer})
            paragraphs += [f"## {heading}", " ".join(sentences)]
        file_name = title.lower().replace(" ", "-") + ".md"
        (folder / "documents" / file_name).write_text("\n\n".join(paragraphs) + "\n")

    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))


if __name__ == "__main__":
    main()
