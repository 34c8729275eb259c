"""Have a local or served model write questions and answers from documents, as rows to train and to test on."""

from recipes.synthesis.settings import DocumentArguments, SynthesizeArguments, WriterArguments
from recipes.toolkit import Command, ServerArguments


def work(
    options: SynthesizeArguments, documents: DocumentArguments, writer: WriterArguments, server: ServerArguments
) -> dict[str, object]:
    """Write train.jsonl and test.jsonl, and return the report. A dry run returns the counts that it prints."""
    # This is imported here, and not at the top of the file, so that --help doesn't wait for `datasets`.
    from recipes.synthesis.synthesizing import synthesize

    return synthesize(options, documents, writer, server)


COMMAND = Command(
    usage="synthesize MODEL --dataset_name DOCUMENTS",
    summary=__doc__,
    example="synthesize qwen3:8b --base_url http://127.0.0.1:11434/v1 --dataset_name handbook --output_dir rows",
    classes=(SynthesizeArguments, DocumentArguments, WriterArguments, ServerArguments),
    work=work,
    also_shown=("dataset_name", "columns", "map", "skip_bad_rows", "max_new_tokens", "base_url", "api_key_env"),
)
main = COMMAND.main
run = COMMAND.run

if __name__ == "__main__":
    main()
