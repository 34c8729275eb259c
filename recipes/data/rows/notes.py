"""The data report's remarks on how rows were read. Each is shown once, however many rows it is about."""

from collections.abc import Iterator

from recipes.data.formats.base import Format
from recipes.data.rows.named_columns import NamedColumns
from recipes.data.rows.prompting import Prompting
from recipes.data.rows.shapes import Fields
from recipes.data.types import Example

# Rows may each have other columns, and so give endless notes about those. They are added only up to this number.
MAX_NOTES = 20


def notes_on_unused_columns(fields: Fields, reference_column: str | None, format: Format) -> Iterator[str]:
    """Yield what becomes of the columns that are neither prompt nor answer."""
    unused = fields.unused
    if reference_column in unused:
        del unused[reference_column]
        yield f"the column {reference_column} is not trained on; it is the reference that scorers compare with"

    filled = [name for name, value in unused.items() if value is not None]
    if unused and not format.model_writes_answers:
        yield f"columns not used: {', '.join(unused)}"
    elif filled:
        yield f"columns that only scorer functions get: {', '.join(filled)}"


def notes_on_prompt(
    example: Example, fields: Fields, format: Format, prompting: Prompting, named: NamedColumns
) -> Iterator[str]:
    """Yield a note for each way in which the row's prompt may not be what the user expects."""
    if prompting.system_prompt and (example.is_tokenised or "text" in fields):
        yield "rows of text or of token ids have no place for the system prompt"

    system_column = fields.columns.get("system")
    overrides_flag = prompting.system_prompt and example.system not in ("", prompting.system_prompt)
    is_beside_template = named.composer.template and system_column and "system" not in named.fields
    if overrides_flag:
        where = f"column {system_column}" if system_column else "their messages"
        yield f"rows with a system prompt of their own, in {where}, keep it in place of --system_prompt"
    elif is_beside_template and example.system:
        yield f"the column {system_column} is each row's system prompt; --columns system= leaves it out"

    is_raw_text = isinstance(example.prompt, str) and example.prompt.strip()
    if is_raw_text and prompting.templating == "questions" and format.has_prompts:
        yield (
            "these strings are joined as they are, and a chat server will send this model another prompt; "
            "--chat_template tokenizer makes them a chat"
        )
