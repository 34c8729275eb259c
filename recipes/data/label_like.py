"""Tell whether answers look like the labels of a classification task."""

from collections import Counter

# Answers count as class labels only within these limits.
MAX_LABELS = 500
_MAX_NUMERIC_LABELS = 30
MAX_LABEL_CHARACTERS = 100


def looks_like_class_labels(answers: Counter[str]) -> bool:
    """Return whether these answers, each with its number of rows, look like the labels of a classification task.

    Labels are few and short, and each occurs in at least two rows on average.
    """
    # Many different numbers are more likely the results of calculations than the names of classes.
    are_numbers = all(answer.strip(" -.").isdigit() for answer in answers)
    max_labels = _MAX_NUMERIC_LABELS if are_numbers else MAX_LABELS
    if not 2 <= len(answers) <= max_labels:
        return False
    are_repeated = answers.total() >= 2 * len(answers)
    return are_repeated and all(len(answer) <= MAX_LABEL_CHARACTERS for answer in answers)
