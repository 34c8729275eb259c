"""Write a made-up log of calls to a large model that sorts help-desk tickets, for trying to replace that model.

    python examples/make_logs.py FILE.jsonl

No model is called. Each line has a request for one of the tickets in tickets.csv, and a response in the form of
OpenAI's Chat Completions, whose answer is that ticket's category. As in a real log, a few calls fail or are cut off.
"""

import csv
import json
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent
CALLS_BETWEEN_FAILURES = 40


def logged_call(number: int, ticket: dict[str, str], system_prompt: str) -> dict:
    messages = [
        {"role": "system", "content": system_prompt},
        {"role": "user", "content": f"Subject: {ticket['Subject']}\n{ticket['Body']}"},
    ]
    request = {"model": "large", "messages": messages}
    if number % CALLS_BETWEEN_FAILURES == 10:
        return {"request": request, "response": {"error": {"message": "Too many requests.", "code": "rate_limit"}}}

    is_cut = number % CALLS_BETWEEN_FAILURES == 30
    answer = "This ticket is about" if is_cut else ticket["Category"]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": answer},
        "finish_reason": "length" if is_cut else "stop",
    }
    response = {
        "id": f"call-{number}",
        "object": "chat.completion",
        "created": 0,
        "model": "large",
        "choices": [choice],
    }
    return {"request": request, "response": response}


def main() -> None:
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    system_prompt = (EXAMPLES / "tickets_system.txt").read_text(encoding="utf-8").strip()
    with (EXAMPLES / "tickets.csv").open(encoding="utf-8", newline="") as tickets, path.open("w") as log:
        for number, ticket in enumerate(csv.DictReader(tickets)):
            log.write(json.dumps(logged_call(number, ticket, system_prompt)) + "\n")


if __name__ == "__main__":
    main()
