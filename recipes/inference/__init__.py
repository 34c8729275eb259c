"""Ask a model, whether it is in a folder, on the hub, in memory or behind a server. `recipes.load` returns one.

Every command that needs answers takes the same three steps:

    rows  ->  `Model.read_rows`  ->  examples  ->  `Model.queries`  ->  queries  ->  `Model.answer`  ->  answers

opening.py         `load` and `open_models`: what a name stands for
model.py           `Model`, with `predict` and `chat`. Start reading here.
local.py           `LocalModel`, whose weights are in this process
served.py          `ServedModel`, whose weights are behind an OpenAI-compatible server
queries.py         `Query`: a question, how to answer it, and who waits for the answer
answerer.py        the one loop in which a model's weights answer queries. Training's --metrics uses it too.
choice_tokens.py   the tokens of labels, or of a question's own choices
answers.py         `Answer`
answer_reader.py   takes a model's text apart into reasoning, content and tool calls
labels.py          tells which label a text is
label_files.py     reads --choices
json_data.py       puts a text into a prompt so that it stays data
tool_use.py        runs the tools that a model calls
client/            sends requests to a server
"""
