"""The section of a model card that has the scores from `recipes evaluate`. It is added after the card was written."""

from pathlib import Path

from recipes.run.card_parts import code_cell
from recipes.storage.evaluations import GENERAL, Score
from recipes.storage.local_paths import shortened_data_name
from recipes.storage.written import WrittenFiles
from trainers.runtime.console import format_estimate, notice, printable
from trainers.runtime.files import write_atomically

_CARD_FILE = "README.md"
_HEADING = "### Test scores"
_NEXT_HEADING = "\n## Data\n"  # The section goes before this, at the end of the results.


def scores_section(scores: list[Score]) -> str:
    """Return the section as Markdown, or "" if there are no scores.

    public_card.py finds a data set's name by its place in the table, before the number of prompts.
    """
    if not scores:
        return ""
    rows = [["data", "prompts", "metric", "score", "change from the base model", "remarks"], ["---"] * 6]
    for score in scores:
        is_bundled = score.is_regression_set and score.data == GENERAL
        name = "general (model-written)" if is_bundled else code_cell(shortened_data_name(score.data))
        estimate = format_estimate(score.estimate)
        change = format_estimate(score.change_from_base, "+")
        rows.append([name, f"{score.prompts:,}", code_cell(score.metric), estimate, change, score.remarks])
    if not any(score.remarks for score in scores):
        rows = [row[:-1] for row in rows]

    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    introduction = "`recipes evaluate` measured these on prompts that the model wasn't trained on."
    if any(score.estimate["low"] is not None for score in scores):
        introduction += " In brackets are 95% intervals."
    return printable(f"{_HEADING}\n\n{introduction}\n\n{table}\n")


def update_card(run: Path, section: str, earlier_section: str) -> bool:
    """Put `section` into a run's card, in place of `earlier_section` if it has that. Return whether it was written.

    All else in the card stays as it is. If the user has edited the earlier section, nothing is changed.
    """
    path = run / _CARD_FILE
    if not section or not path.is_file() or path.is_symlink():
        return False
    # With this error handler, bytes that an editor saved in another encoding are written back as they were.
    card = path.read_bytes().decode(errors="surrogateescape")
    line_end = "\r\n" if "\r\n" in card else "\n"
    card = card.replace("\r\n", "\n")

    if earlier_section and earlier_section in card:
        card = card.replace(earlier_section, section, 1)
    elif f"\n{_HEADING}\n" in card:
        notice(f"The test scores in {path} were edited, so they are not updated. Delete that section to get it anew.")
        return False
    else:
        before, next_heading, after = card.partition(_NEXT_HEADING)
        card = f"{before}\n{section}{next_heading}{after}"

    content = card.replace("\n", line_end).encode(errors="surrogateescape")
    files = WrittenFiles(run)
    if files.is_own(_CARD_FILE):
        with files.writing(_CARD_FILE) as temporary:
            temporary.write_bytes(content)
    else:  # It stays unrecorded, so that later commands still protect the user's edits.
        write_atomically(path, content)
    return True
