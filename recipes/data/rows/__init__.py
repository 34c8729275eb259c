"""Turn a row of any file into TRL's own row, which has `prompt`, `completion`, `chosen`, `rejected` and so on.

The user's --map function comes first (read/mapping.py). `Recogniser` in recogniser.py then takes these steps:

    1. Apply the flags      named_columns.py              --columns, whose dotted paths columns.py follows
                            compose.py                    --prompt_template and --answer_columns
    2. Translate            dialects.py                   other tools' rows
                            logs.py, logged_answers.py    logged calls to OpenAI's API
                            responses_api.py
                            winners.py                    two answers and a winner
    3. Find the shape       shapes.py                     which column holds which field
                            unknown_rows.py               the message for a row that has no shape
    4. Make TRL's row       sides.py, trl_row.py          the prompt and the answers, as plain text or as a chat
                            prompting.py                  which rows become chats, and what the settings add
                            choices.py, token_ids.py      multiple choice, and rows that come tokenised
                            images.py
    5. Check the meaning    meaning.py                    refuses a row that would be trained as something else
    6. Describe it          identify.py, notes.py         its prompt's identity, and remarks for the data report

values.py, messages.py, message_parts.py and tool_calls.py read single cells. remedies.py writes the flags that a
refusal recommends. expected_calls.py finds the turns of a finished row at which tool calls are scored.
"""
