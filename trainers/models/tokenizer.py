"""Load a tokenizer, and give it a pad token and the chat template asked for."""

import json
import re
from contextlib import suppress
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from trainers.models.endings import ANSWER, PLACEHOLDER, QUESTION, TEMPLATE_ERRORS
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal

TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "zephyr": (
        "{% for m in messages %}{{ '<|' + m['role'] + '|>\\n' + m['content'] + eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    ),
}
_TEXT_AS_PARTS = (
    "{%- set all = namespace(turns=[]) %}{%- for m in messages %}{%- set all.turns = all.turns + "
    "[dict(m, content=[{'type': 'text', 'text': m.content}]) if m.content is string else m] %}{%- endfor %}"
    "{%- set messages = all.turns %}{{- '' }}"
)
_MARKER = re.compile(r"<\|[^\s|<>]+\|>|<(?:start|end)_of_turn>")


def load_tokenizer(
    source: ModelSource,
    chat_template: str = "auto",
    eos_token: str | None = None,
    pad_token: str | None = None,
) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """The tokenizer, and the ids of tokens that the model has yet to learn."""
    tokenizer, name = _load_saved_tokenizer(source)
    known = len(tokenizer)
    new_ids = set()
    if source.has_towers:
        find = source.file if name == source.name else source.base_file
        _use_processors_template(tokenizer, find("chat_template.json"))
    if chat_template == "tokenizer" and not tokenizer.chat_template:
        raise Refusal(f"{name} has no chat template. Pass --chat_template chatml, zephyr or a Jinja file.")
    if chat_template not in ("auto", "none", "tokenizer"):
        new_ids = _install_template(tokenizer, chat_template)
    for role, token in (("eos_token", eos_token), ("pad_token", pad_token)):
        if token is not None:
            if token not in tokenizer.get_vocab():
                raise Refusal(f"--{role} {token!r} is not a token of {name}. Name one that is.")
            setattr(tokenizer, role, token)
    if tokenizer.eos_token is None:
        raise Refusal(f"The tokenizer of {name} has no end token. Name one with --eos_token.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if source.adapter is None:
        known = min(known, source.vocab_size)
    return tokenizer, sorted(new_ids | set(range(known, len(tokenizer))))


def count_saved_tokens(source: ModelSource) -> int | None:
    """Return the size of the vocabulary that the model was saved with, or None if it has no tokenizer of its own."""
    try:
        return len(_load_saved_tokenizer(source)[0])
    except Refusal:
        return None


def _load_saved_tokenizer(source: ModelSource) -> tuple[PreTrainedTokenizerBase, str]:
    """Return the tokenizer as it was saved, and where it is: an adapter without one uses that of its base."""
    name, revision = source.name, source.revision
    if source.adapter is not None and not source.file("tokenizer_config.json"):
        name, revision = source.base, source.base_revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, cache_dir=source.cache_dir, trust_remote_code=source.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise Refusal(f"Can't load the tokenizer of {name}: {str(error).splitlines()[0]}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refusal(f"{name} has no tokenizer files. Save the model's tokenizer into that folder.")
    return tokenizer, name


def refuse_unfit_reference(reference: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    if reference.head is not LM_HEAD:
        raise Refusal(f"The reference {reference.name} is a reward model. Choose a language model.")
    if not load_tokenizer(reference)[0].get_vocab().items() <= tokenizer.get_vocab().items():
        raise Refusal(f"The reference {reference.name} has another vocabulary. Choose one with the model's.")


def refuse_unfit_teacher(teacher: ModelSource, student: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Their probabilities are compared id by id, so each id must be the same token for both."""
    if teacher.head is not LM_HEAD:
        raise Refusal(f"The teacher {teacher.name} is a reward model. Choose a language model, or use `recipes grpo`.")
    own = load_tokenizer(teacher)[0]
    theirs, ours = ({index: token for token, index in one.get_vocab().items()} for one in (own, tokenizer))
    different = [index for index in theirs.keys() | ours.keys() if theirs.get(index) != ours.get(index)]
    if different:
        first = min(different)
        raise Refusal(
            f"The teacher {teacher.name} has other tokens than the student: {len(different):,} ids differ, such as "
            f"{first}, which is {theirs.get(first)!r} for it and {ours.get(first)!r} for the student. Choose a teacher "
            "with the student's tokenizer, or train on its answers: `recipes generate`, then `recipes sft`."
        )
    if max(teacher.vocab_size, len(own)) < student.vocab_size:
        raise Refusal(
            f"The teacher {teacher.name} scores {teacher.vocab_size:,} ids and the student {student.vocab_size:,}. "
            "Choose a teacher with at least as many."
        )
    if teacher.identity() == student.identity():
        raise Refusal(f"The teacher {teacher.name} is the student itself, so there is nothing to learn.")


def _use_processors_template(tokenizer: PreTrainedTokenizerBase, path: str | None) -> None:
    """Where a processor has a template of its own, that is the one for images. Some take text only as parts."""
    if path:
        tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template", tokenizer.chat_template)

    def shows(content: str | list) -> bool:
        with suppress(*TEMPLATE_ERRORS):
            return PLACEHOLDER in tokenizer.apply_chat_template([QUESTION | {"content": content}], tokenize=False)
        return False

    takes_only_parts = not shows(PLACEHOLDER) and shows([{"type": "text", "text": PLACEHOLDER}])
    if takes_only_parts and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = _TEXT_AS_PARTS + tokenizer.chat_template


def _template_of_model(name: str) -> str:
    with suppress(OSError, ValueError):
        is_model = "/" in name or Path(name).is_dir()
        template = AutoTokenizer.from_pretrained(name).chat_template if is_model else None
        if isinstance(template, str):
            return template
    raise Refusal(f"--chat_template {name} is no file, and no model with a template. Give one, or chatml or zephyr.")


def _install_template(tokenizer: PreTrainedTokenizerBase, choice: str) -> set[int]:
    if choice in TEMPLATES:
        # Templates write BOS themselves, since `apply_chat_template` adds no special tokens.
        template = TEMPLATES[choice]
        if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
            template = "{{ bos_token }}" + template
    elif "{%" in choice or "{{" in choice:
        template = choice
    elif Path(choice).is_file():
        template = Path(choice).read_text(encoding="utf-8-sig")
    else:
        template = _template_of_model(choice)
    previous, tokenizer.chat_template = str(tokenizer.chat_template), template
    try:
        text = tokenizer.apply_chat_template([QUESTION, ANSWER], tokenize=False)
    except (TemplateError, TypeError) as error:
        raise Refusal(f"--chat_template can't render a question and its answer: {error}") from error
    if PLACEHOLDER not in text:
        raise Refusal("--chat_template leaves the assistant's answer out. It must render `messages`.")
    # Zephyr's role names are ordinary text; its turns end with the EOS that the model knows.
    markers = set(_MARKER.findall(text.partition(PLACEHOLDER)[2]))
    if markers - {tokenizer.eos_token}:
        markers = set(_MARKER.findall(text))
    markers = {marker for marker in markers - {tokenizer.eos_token, tokenizer.bos_token} if marker not in previous}
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    return set(tokenizer.convert_tokens_to_ids(sorted(markers)))
