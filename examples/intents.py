"""A --map function that gives Banking77's rows and the output of `recipes generate` one shape, so they can be mixed.

docs/guides/forgetting.md uses it.
"""


def to_chat(row: dict) -> dict | None:
    if "category" in row:  # This is a row of the task.
        return {"question": f"Intent: {row['text']}", "answer": row["category"]}
    if row.get("cut"):  # The base model didn't finish this answer, and training on it would teach stopping short.
        return None
    return {"prompt": row["prompt"], "answer": row["answer"]}
