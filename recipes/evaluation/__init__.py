"""Measure a model: its results on each row, the scorers of its answers, and intervals.

comparison.py      the steps of `recipes evaluate`. Start reading here.
checks.py          refuses flags that don't fit together
main_data.py       opens the models, and finds the rows to measure them on
planning.py        what is measured for each model, and on which rows
regression.py      the same for --regression_sets, with general.py for the bundled set
measure.py         `Measurement`: one model on one data set, by one of the evaluators
conditions.py      records what a score depends on, so that later commands compare like with like
result_folder.py   writes the results and their report
remembering.py     notes the scores in the folders and on the cards of the runs

These import no heavy library, because `recipes report` uses them too:

stored.py          `Comparison`: the stored results of several models on one data set
metrics.py         each row's score, and which metric is the main one
intervals.py       95% intervals
labels.py          results by label
verdict.py         says in words which model is better
"""
