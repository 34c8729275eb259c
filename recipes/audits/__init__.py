"""The parts of `recipes audit`.

settings.py     reads its flags
auditing.py     runs the checks, and writes and prints what they find
rows.py         a row as the checks see it, and a finding about one
repeats.py      duplicates and leaks, with near_duplicates.py
contradictions.py, typos.py, length_bias.py     the other checks that need no model
own_columns.py  the row's own columns in audit.csv
cleaning.py     --write_clean: which rows the copy omits
folds.py        --folds: rows that a model trained on the other rows finds unlikely
"""
