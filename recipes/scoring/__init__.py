"""Scorers, which give each answer a number. `--metrics`, `--reward_funcs` and `evaluate` all use the same ones.

settings.py       their flags
scorers.py        finds the scorers that those flags name, and runs them on a set of questions
base.py           what every scorer has
built_in.py       exact_match, json_valid, field_accuracy and tool_call_match
matching.py       whether an answer equals its reference, with final_answers.py and numbers.py
tool_calls.py     whether an answer makes the right tool calls
functions.py      a Python function of the user's or of TRL's, with arguments.py and imports.py
judge.py          a served model that grades by a rubric
reward_model.py   a trained reward model
rewards.py        turns scorers into TRL's `reward_funcs`
"""
