"""`recipes runs`, `recipes report`, and the report.html that `recipes evaluate` writes.

Everything here reads stored files, and imports neither PyTorch nor the Hugging Face libraries.

    folders  ->  gathering.py  ->  `Contents`  ->  page.py  ->  HTML

stored_runs.py     `StoredRun`: what a run's folder says about it
differences.py     the settings in which runs differ
listing.py         the output of `recipes runs`
gathering.py       finds the runs, evaluations and sweeps that go on a page
joining.py         puts separate evaluations of the same rows side by side
findings.py        the verdict on sweeps, and on runs that were not evaluated together
privacy.py         keeps paths and credentials off the page
page.py            fills the template. Start reading here.
metric_tables.py   the metrics, with their intervals drawn
charts.py          the training curves, and accuracy against coverage
rows.py            the rows, as the JSON that the page's script shows
turns.py           prompts and answers as turns, with their reasoning, tool calls and images
classifier.py      the confusion matrix's counts, and the thresholds for --min_probability
template/          the page's HTML, styles and scripts
"""
