"""Run `recipes synthesize`: one request for each passage's facts, and then one for each fact's wordings."""

from dataclasses import asdict
from itertools import compress
from pathlib import Path

from recipes.synthesis.documents import read_documents
from recipes.synthesis.drops import Drops
from recipes.synthesis.facts import Fact, facts_of_passage, with_distinct_questions
from recipes.synthesis.output import refuse_folder_among_documents, replies_file, write_folder
from recipes.synthesis.passages import Passage, split_into_passages
from recipes.synthesis.prompts import Chat, chat_for_facts, chat_for_wordings
from recipes.synthesis.replies import FAILED
from recipes.synthesis.settings import DocumentArguments, SynthesizeArguments, WriterArguments
from recipes.synthesis.wordings import WordedFact, divide_wordings
from recipes.synthesis.writer import Reply, ask, have_saved_replies, open_writer
from recipes.toolkit import Journal, Model, ServerArguments, notice, open_journal, say, table
from trainers import Refusal, RunFailure


def synthesize(
    options: SynthesizeArguments, reading: DocumentArguments, writing: WriterArguments, server: ServerArguments
) -> dict[str, object]:
    """Write the output folder, and return its report. A dry run returns the counts that it prints."""
    folder = Path(options.output_dir).expanduser()
    drops = Drops()
    files, documents = read_documents(reading, drops)
    refuse_folder_among_documents(folder, str(reading.dataset_name), files)
    passages = [passage for document in documents for passage in split_into_passages(document, options.passage_length)]
    if not passages:
        raise Refusal(f"{reading.dataset_name} has no text to ask about. Name other documents with --dataset_name.")
    counts = {"documents": len(documents), "passages": len(passages)}
    model = open_writer(options.model_name_or_path, writing, server)

    if options.dry_run:
        model.journal = Journal(replies_file(folder), is_lasting=True)
        counts |= _count_requests(model, passages, options)
        _print_chat(_chats_for_facts(passages, options)[0])
        return _print_report(counts, drops)

    with open_journal(replies_file(folder), folder, is_lasting=True) as journal:
        model.journal = journal
        replies = _ask_aloud(model, _chats_for_facts(passages, options), "the facts in each passage")
        pairs = _supported_pairs(passages, replies, options, drops)
        facts = with_distinct_questions(pairs, drops)
        replies = _ask_aloud(model, _chats_for_wordings(facts, options), "other wordings of each question")
        worded_facts = divide_wordings(facts, replies, pairs, options, writing.seed, drops)

        report = _print_report(counts | _count_rows(worded_facts), drops)
        if not worded_facts:
            raise RunFailure(
                f"No question from {options.model_name_or_path} passed the checks, so no rows were written. Try a "
                "stronger model, or a higher --max_new_tokens if its replies were cut."
            )
        write_folder(folder, worded_facts, report)

    if any(drop.reason == FAILED for drop in drops.listed()):
        notice("Some requests failed. Run the same command again to send only those.")
    say(f"Saved train.jsonl and test.jsonl to {folder}. Read some of the rows before you train on them.")
    return report


def _chats_for_facts(passages: list[Passage], options: SynthesizeArguments) -> list[Chat]:
    return [chat_for_facts(passage.headings, passage.text, options.questions_per_passage) for passage in passages]


def _chats_for_wordings(facts: list[Fact], options: SynthesizeArguments) -> list[Chat]:
    # The question itself is a wording too, so this leaves one to spare.
    count = options.train_wordings + options.test_wordings
    return [chat_for_wordings(fact.question, count) for fact in facts]


def _ask_aloud(model: Model, chats: list[Chat], subject: str) -> list[Reply]:
    """Say how many requests are sent, which a log without progress bars shows too, and return all replies."""
    saved_count = sum(have_saved_replies(model, chats))
    say(f"Asking for {subject}: {len(chats) - saved_count:,} requests to send, {saved_count:,} replies already saved.")
    return ask(model, chats)


def _supported_pairs(
    passages: list[Passage], replies: list[Reply], options: SynthesizeArguments, drops: Drops
) -> list[Fact]:
    pairs = []
    for passage, reply in zip(passages, replies, strict=True):
        pairs += facts_of_passage(passage, reply, options.questions_per_passage, drops)
    return pairs


def _count_requests(model: Model, passages: list[Passage], options: SynthesizeArguments) -> dict[str, int]:
    """Return how many requests a real run would send, by following the saved replies as far as they go."""
    chats = _chats_for_facts(passages, options)
    is_saved = have_saved_replies(model, chats)
    saved_replies = ask(model, list(compress(chats, is_saved)))
    pairs = _supported_pairs(list(compress(passages, is_saved)), saved_replies, options, Drops())
    facts = with_distinct_questions(pairs, Drops())
    are_wordings_saved = have_saved_replies(model, _chats_for_wordings(facts, options))

    new_passages = is_saved.count(False)
    known_requests = new_passages + are_wordings_saved.count(False)
    return {
        "saved_replies": sum(is_saved) + sum(are_wordings_saved),
        "requests_for_passages": new_passages,
        "requests_in_all_at_most": known_requests + new_passages * options.questions_per_passage,
    }


def _count_rows(worded_facts: list[WordedFact]) -> dict[str, int]:
    return {
        "facts": len(worded_facts),
        "train_rows": sum(len(worded.train) for worded in worded_facts),
        "test_rows": sum(len(worded.test) for worded in worded_facts),
    }


def _print_chat(chat: Chat) -> None:
    say("The prompt for the first passage:\n")
    for turn in chat:
        say(f"[{turn['role']}]\n{turn['content']}\n")


def _print_report(counts: dict[str, int], drops: Drops) -> dict[str, object]:
    """Print the counts and what was dropped, and return both as JSON data."""
    say(table([(name.replace("_", " "), f"{count:,}") for name, count in counts.items()]))
    for line in drops.lines():
        say(line)
    return {**counts, "dropped": [asdict(drop) for drop in drops.listed()]}
