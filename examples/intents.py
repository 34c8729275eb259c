"""A --map function that writes the prompts for Banking77's rows, and leaves the other rows of a mixture as they are.

docs/guides/forgetting.md uses it.
"""


def to_chat(row: dict) -> dict:
    if "category" in row:  # This is a row of the task.
        return {"question": f"Intent: {row['text']}", "answer": row["category"]}
    return row
