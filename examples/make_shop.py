"""Write two data sets for the tools in shop.py: logs of their use for sft, and questions for grpo.

    python examples/make_shop.py FOLDER

FOLDER/logs has chats in which the assistant calls a tool. A log's question either names its tool, or is so vague that
any tool will do. So the logs teach the format of a call, and to try a tool, but not which tool to choose.

FOLDER/questions has questions that each need one particular tool, without naming it. Only rewards can teach that
choice. The scorers `calls_a_tool` and `calls_the_right_tool` measure the format and the choice separately.

No item is in two splits.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent))  # --metrics loads this file from any working directory.
import shop

Row = dict[str, Any]
Message = dict[str, Any]

ITEMS = """lamp chair table sofa mirror rug clock vase desk shelf bed pillow blanket curtain stool bench kettle toaster
pan pot knife fork spoon plate bowl cup jug tray hammer drill saw ladder bucket broom rake shovel hose tent rope torch
bicycle helmet guitar drum piano camera printer keyboard fan heater radio wallet umbrella suitcase jacket scarf glove
boot belt hat candle basket towel brush""".split()  # noqa: SIM905
QUESTIONS_BY_TOOL = {
    "price": ["What do I pay for the {}?", "How dear is the {}?", "What will the {} set me back?"],
    "stock": ["How many of the {} are left?", "How much of the {} can I order?", "What is the supply of the {}?"],
    "weight": ["How heavy is the {}?", "What do the scales say for the {}?", "How much do I carry with the {}?"],
}
VAGUE_QUESTIONS = [
    "Tell me about the {}.",
    "What do you have on the {}?",
    "How about the {}?",
    "How much do you know of the {}?",
]


def calls_a_tool(parsed_completions: list[list[Message]]) -> list[bool]:
    """Return, for each answer, whether its first turn calls any tool."""
    return [bool(turns[0].get("tool_calls")) for turns in parsed_completions]


def calls_the_right_tool(parsed_completions: list[list[Message]], tool: list[str], item: list[str]) -> list[bool]:
    """Return, for each answer, whether its first turn makes exactly one call: of the row's tool, for the row's item.

    `tool` and `item` are the data's columns of those names.
    """
    scores = []
    for turns, expected_tool, expected_item in zip(parsed_completions, tool, item, strict=True):
        calls = [call["function"] for call in turns[0].get("tool_calls", ())]
        scores.append(calls == [{"name": expected_tool, "arguments": {"item": expected_item}}])
    return scores


def make_questions(items: list[str]) -> list[Row]:
    """Return a row for each question about each item. Its answer is what the right tool returns."""
    rows = []
    for item in items:
        for tool, questions in QUESTIONS_BY_TOOL.items():
            answer = str(getattr(shop, tool)(item))
            for question in questions:
                rows.append({"question": question.format(item), "answer": answer, "tool": tool, "item": item})
    return rows


def make_log(row: Row, question: str) -> Row:
    """Return a chat in which the assistant answers `question` by calling the row's tool and repeating its result."""
    call = {"type": "function", "function": {"name": row["tool"], "arguments": {"item": row["item"]}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": row["answer"]},
        {"role": "assistant", "content": row["answer"]},
    ]
    return {"messages": messages}


def write_jsonl(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    folder = Path(sys.argv[1])
    rng = random.Random(0)
    items = ITEMS.copy()
    rng.shuffle(items)
    items_by_split = {"test": items[:12], "validation": items[12:14], "train": items[14:]}

    for split, split_items in items_by_split.items():
        questions = make_questions(split_items)
        rng.shuffle(questions)
        write_jsonl(folder / "questions" / f"{split}.jsonl", questions)

        one_row_per_call = {(row["tool"], row["item"]): row for row in questions}.values()
        logs = [make_log(row, f"What is the {row['tool']} of the {row['item']}?") for row in one_row_per_call]
        if split == "train":
            logs += [make_log(row, rng.choice(VAGUE_QUESTIONS).format(row["item"])) for row in one_row_per_call]
        write_jsonl(folder / "logs" / f"{split}.jsonl", logs)


if __name__ == "__main__":
    main()
