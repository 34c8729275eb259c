"""Write questions for the tools in shop.py, and logs of their use: python examples/make_shop.py FOLDER

The logs' questions name their tool, or are vague and get any, so they teach the format and to try a tool. The other
questions need one tool without naming it, which only rewards can teach. The two scorers tell format from choice. No
item is in two splits.
"""

import json
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
import shop

ITEMS = """lamp chair table sofa mirror rug clock vase desk shelf bed pillow blanket curtain stool bench kettle toaster
pan pot knife fork spoon plate bowl cup jug tray hammer drill saw ladder bucket broom rake shovel hose tent rope torch
bicycle helmet guitar drum piano camera printer keyboard fan heater radio wallet umbrella suitcase jacket scarf glove
boot belt hat candle basket towel brush""".split()  # noqa: SIM905
QUESTIONS = {
    "price": ["What do I pay for the {}?", "How dear is the {}?", "What will the {} set me back?"],
    "stock": ["How many of the {} are left?", "How much of the {} can I order?", "What is the supply of the {}?"],
    "weight": ["How heavy is the {}?", "What do the scales say for the {}?", "How much do I carry with the {}?"],
}
VAGUE = ["Tell me about the {}.", "What do you have on the {}?", "How about the {}?", "How much do you know of the {}?"]


def calls_a_tool(parsed_completions):
    return [bool(turns[0].get("tool_calls")) for turns in parsed_completions]


def calls_the_right_tool(parsed_completions, tool, item):
    first_calls = ([call["function"] for call in turns[0].get("tool_calls", ())] for turns in parsed_completions)
    wanted = ([{"name": name, "arguments": {"item": one}}] for name, one in zip(tool, item, strict=True))
    return [calls == right for calls, right in zip(first_calls, wanted, strict=True)]


def rows(items):
    return [
        {"question": question.format(item), "answer": str(getattr(shop, tool)(item)), "tool": tool, "item": item}
        for item in items
        for tool, questions in QUESTIONS.items()
        for question in questions
    ]


def log(row, question="What is the {tool} of the {0}?"):
    call = {"type": "function", "function": {"name": row["tool"], "arguments": {"item": row["item"]}}}
    question = question.format(row["item"], tool=row["tool"])
    turns = [("user", question), ("assistant", ""), ("tool", row["answer"]), ("assistant", row["answer"])]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[1]["tool_calls"] = [call]
    return {"messages": messages}


def write(path, found):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in found))


if __name__ == "__main__":
    draw, folder = random.Random(0), Path(sys.argv[1])
    draw.shuffle(ITEMS)
    for split, items in {"test": ITEMS[:12], "validation": ITEMS[12:14], "train": ITEMS[14:]}.items():
        found = rows(items)
        draw.shuffle(found)
        write(folder / "questions" / f"{split}.jsonl", found)
        calls = list({(row["tool"], row["item"]): row for row in found}.values())
        vague = [log(row, draw.choice(VAGUE)) for row in calls if split == "train"]
        write(folder / "logs" / f"{split}.jsonl", [*map(log, calls), *vague])
