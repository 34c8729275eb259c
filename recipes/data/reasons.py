"""The short reasons under which data_report.json counts dropped and truncated rows, and what each one means.

The short reasons are JSON keys that scripts and later releases read, so they never change. The console shows the
explanation instead. Each explanation contains its key's words, so that a user can find the key in the file.
"""

BAD_ROW = "bad row"
TOO_LONG = "too long"
TOO_LONG_WITH_IMAGES = "too long with their images"
LEFT_OUT_BY_MAP = "left out by --map"
UNLABELLED = "unlabelled"
LOGGED_FAILURE = "failed call"
LOGGED_REFUSAL = "refused answer"
LOGGED_CUT = "cut answer"

# In any recipe, rows that are dropped for these reasons don't count towards --max_dropped_fraction, since the user or
# the data itself says that they are not to be used. Each comes with the advice for when no other row is left.
INTENDED_DROPS = {
    LEFT_OUT_BY_MAP: "Check that the function returns its row",
    UNLABELLED: "Choose a split that has labels",
    LOGGED_FAILURE: "Check that the logs have the responses too",
    LOGGED_REFUSAL: "Use logs of calls that were answered",
    LOGGED_CUT: "Use answers that were written with a higher limit of tokens",
}

_EXPLANATIONS = {
    # Why a row was dropped.
    BAD_ROW: "the row can't be parsed, and --skip_bad_rows skips each such bad row",
    TOO_LONG: "the row is too long for --max_length",
    TOO_LONG_WITH_IMAGES: "such rows are too long with their images for --max_length, and can't be truncated",
    "too short": "the document is too short for --min_train_seq_length or --min_eval_seq_length",
    "empty text": "the row has only empty text",
    "empty prompt": "the row has an empty prompt",
    "empty answer": "the row has an empty answer",
    "no assistant turn": "the chat has no assistant turn, so there is no answer to train on",
    "nothing to train on": "the row has nothing to train on, as none of its tokens would count towards the loss",
    "equal sides": "the chosen and the rejected answer are the same (equal sides)",
    "no winner": "the pair has no winner, as its verdict is a tie or is empty",
    "labelled bad": "the answer is labelled bad",
    LEFT_OUT_BY_MAP: "the row was left out by --map, whose function returned nothing for it",
    UNLABELLED: "the row is unlabelled, as its class is -1",
    LOGGED_FAILURE: "the log has a failed call, which got an error or no complete response",
    LOGGED_REFUSAL: "the log has a refused answer, or one that a content filter stopped",
    LOGGED_CUT: "the row has a cut answer, which stopped before its end, as at the limit of tokens",
    # How a row was truncated.
    "end cut": "the end of the row was truncated to fit --max_length (end cut)",
    "start cut": "the start of the row was truncated to fit --max_length (start cut)",
    "prompt cut": "the prompt was truncated to fit --max_length or --max_prompt_length (prompt cut)",
    "answers cut": "the end of the answer was truncated to fit --max_length (answers cut)",
}


def explain(reason: str) -> str:
    """Return what a short reason such as "equal sides" means. Any other reason is returned unchanged."""
    return _EXPLANATIONS.get(reason, reason)
