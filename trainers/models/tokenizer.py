"""Load a tokenizer and set its chat template and special tokens. Check that a reference or a teacher shares it."""

import json
import re
from contextlib import suppress
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from trainers.models.endings import PLACEHOLDER, PROBE_ANSWER, PROBE_QUESTION, TEMPLATE_ERRORS
from trainers.models.heads import LM_HEAD
from trainers.models.source import ModelSource
from trainers.runtime.errors import Refusal

# The built-in chat templates, which --chat_template selects by name.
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
# Put before a template, this turns each message's content from a string into [{"type": "text", "text": ...}].
_CONVERT_TEXT_TO_PARTS = (
    "{%- set all = namespace(turns=[]) %}{%- for m in messages %}{%- set all.turns = all.turns + "
    "[dict(m, content=[{'type': 'text', 'text': m.content}]) if m.content is string else m] %}{%- endfor %}"
    "{%- set messages = all.turns %}{{- '' }}"
)
_TURN_MARKER = re.compile(r"<\|[^\s|<>]+\|>|<(?:start|end)_of_turn>")  # such as <|im_end|> or <end_of_turn>


# Loading.


def load_tokenizer(
    source: ModelSource,
    chat_template: str = "auto",
    eos_token: str | None = None,
    pad_token: str | None = None,
) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """Return the model's tokenizer, and the ids of the tokens that the model has yet to learn.

    The optional arguments are the values of the flags of the same names. The tokens to learn are the turn markers of a
    new chat template, and any tokens that the model has no embedding for.
    """
    tokenizer, location = _load_saved_tokenizer(source)
    known_tokens = len(tokenizer)
    if source.adapter is None:  # An adapter may have learnt tokens that are beyond its base model's embeddings.
        known_tokens = min(known_tokens, source.vocab_size)

    if source.has_towers:
        find_file = source.file if location == source.name else source.base_file
        _use_processor_template(tokenizer, find_file("chat_template.json"))
    if chat_template == "tokenizer" and not tokenizer.chat_template:
        raise Refusal(
            f"{location} has no chat template. Set --chat_template to chatml, zephyr or the path of a Jinja file."
        )
    marker_ids = set()
    if chat_template not in ("auto", "none", "tokenizer"):
        marker_ids = _install_template(tokenizer, chat_template)
    _set_end_and_pad_tokens(tokenizer, location, eos_token, pad_token)

    new_token_ids = marker_ids | set(range(known_tokens, len(tokenizer)))
    return tokenizer, sorted(new_token_ids)


def count_saved_tokens(source: ModelSource) -> int | None:
    """Return the size of the vocabulary that the model was saved with, or None if it has no tokenizer of its own."""
    try:
        tokenizer, _ = _load_saved_tokenizer(source)
    except Refusal:
        return None
    return len(tokenizer)


def _load_saved_tokenizer(source: ModelSource) -> tuple[PreTrainedTokenizerBase, str]:
    """Return the tokenizer as it was saved, and its folder or hub id. An adapter without one uses its base model's."""
    location = source.name
    revision = source.revision
    if source.adapter is not None and not source.file("tokenizer_config.json"):
        location = source.base
        revision = source.base_revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=revision, cache_dir=source.cache_dir, trust_remote_code=source.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise Refusal(f"Can't load the tokenizer of {location}: {str(error).splitlines()[0]}") from error
    # Without tokenizer files, transformers may build a tokenizer that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refusal(f"{location} has no tokenizer files. Save the model's tokenizer into that folder.")
    return tokenizer, location


def _set_end_and_pad_tokens(
    tokenizer: PreTrainedTokenizerBase, location: str, eos_token: str | None, pad_token: str | None
) -> None:
    """Apply --eos_token and --pad_token, and pad with the end token if the tokenizer still has no pad token."""
    for setting, token in (("eos_token", eos_token), ("pad_token", pad_token)):
        if token is None:
            continue
        if token not in tokenizer.get_vocab():
            raise Refusal(f"--{setting} {token!r} is not a token of {location}. Choose a token from its vocabulary.")
        setattr(tokenizer, setting, token)
    if tokenizer.eos_token is None:
        raise Refusal(f"The tokenizer of {location} has no end token. Choose one of its tokens with --eos_token.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


# Chat templates.


def _use_processor_template(tokenizer: PreTrainedTokenizerBase, template_file: str | None) -> None:
    """Give a multimodal model's tokenizer the template that handles images, and make it accept plain strings.

    `template_file` is the processor's chat_template.json, if the model has one.
    """
    if template_file:
        stored = json.loads(Path(template_file).read_bytes())
        tokenizer.chat_template = stored.get("chat_template", tokenizer.chat_template)

    if _renders_placeholder(tokenizer, PLACEHOLDER):
        return
    accepts_parts = _renders_placeholder(tokenizer, [{"type": "text", "text": PLACEHOLDER}])
    if accepts_parts and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = _CONVERT_TEXT_TO_PARTS + tokenizer.chat_template


def _renders_placeholder(tokenizer: PreTrainedTokenizerBase, content: str | list[dict[str, str]]) -> bool:
    """Return whether the chat template writes out the placeholder text, given a user message with this content."""
    try:
        return PLACEHOLDER in tokenizer.apply_chat_template([PROBE_QUESTION | {"content": content}], tokenize=False)
    except TEMPLATE_ERRORS:
        return False


def _install_template(tokenizer: PreTrainedTokenizerBase, choice: str) -> set[int]:
    """Give the tokenizer the template that --chat_template names, and return the ids of its new turn markers.

    Each such marker is added to the tokenizer as a special token.
    """
    previous_template = str(tokenizer.chat_template)
    tokenizer.chat_template = _template_text(tokenizer, choice)

    markers = _turn_markers(tokenizer, _render_example_chat(tokenizer))
    new_markers = sorted(marker for marker in markers if marker not in previous_template)
    tokenizer.add_tokens(new_markers, special_tokens=True)
    return set(tokenizer.convert_tokens_to_ids(new_markers))


def _template_text(tokenizer: PreTrainedTokenizerBase, choice: str) -> str:
    """Return the Jinja text for a --chat_template that is a built-in template's name, Jinja text, a file or a model."""
    if choice in TEMPLATES:
        # A template must write BOS itself, because `apply_chat_template` adds no special tokens.
        starts_with_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return "{{ bos_token }}" + TEMPLATES[choice] if starts_with_bos else TEMPLATES[choice]
    if "{%" in choice or "{{" in choice:
        return choice
    if Path(choice).is_file():
        return Path(choice).read_text(encoding="utf-8-sig")
    return _template_of_model(choice)


def _template_of_model(name: str) -> str:
    """Return the chat template of the model with this folder or hub id, and refuse a name that leads to none."""
    with suppress(OSError, ValueError):
        may_be_model = "/" in name or Path(name).is_dir()
        template = AutoTokenizer.from_pretrained(name).chat_template if may_be_model else None
        if isinstance(template, str):
            return template
    raise Refusal(
        f"--chat_template {name} is neither a file nor a model that has a chat template. Set it to a Jinja file, such "
        "a model, chatml or zephyr."
    )


def _render_example_chat(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a question and a placeholder answer in the tokenizer's template. Refuse a template that can't do that."""
    try:
        text = tokenizer.apply_chat_template([PROBE_QUESTION, PROBE_ANSWER], tokenize=False)
    except (TemplateError, TypeError) as error:
        raise Refusal(f"--chat_template can't render a chat of one question and its answer: {error}") from error
    if PLACEHOLDER not in text:
        raise Refusal(
            "--chat_template doesn't write the assistant's answer. Use a template that renders the content of every "
            "message in `messages`."
        )
    return text


def _turn_markers(tokenizer: PreTrainedTokenizerBase, example_chat: str) -> set[str]:
    """Return the markers in a rendered chat that should each be one token, apart from the tokenizer's BOS and EOS.

    A template that ends an answer with no marker but EOS needs none. Zephyr's <|user|>, for example, is ordinary text.
    """
    after_answer = example_chat.partition(PLACEHOLDER)[2]
    own_end_markers = set(_TURN_MARKER.findall(after_answer)) - {tokenizer.eos_token}
    if not own_end_markers:
        return set()
    return set(_TURN_MARKER.findall(example_chat)) - {tokenizer.eos_token, tokenizer.bos_token}


# Other models that read the trained model's tokens.


def refuse_incompatible_reference(reference: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a reference that isn't a language model, or that has a token which `tokenizer` lacks under that id."""
    if reference.head is not LM_HEAD:
        raise Refusal(f"The reference {reference.name} is a reward model. Choose a language model as the reference.")
    reference_tokenizer, _ = load_tokenizer(reference)
    is_subset = reference_tokenizer.get_vocab().items() <= tokenizer.get_vocab().items()
    if not is_subset:
        raise Refusal(
            f"The reference {reference.name} has a different vocabulary than the model. Choose a reference that has "
            "the same tokenizer."
        )


def refuse_incompatible_teacher(teacher: ModelSource, student: ModelSource, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a teacher that the student, whose tokenizer is given, can't be distilled from."""
    if teacher.head is not LM_HEAD:
        raise Refusal(
            f"The teacher {teacher.name} is a reward model. Choose a language model as the teacher, or train on the "
            "reward model's scores with `recipes grpo`."
        )
    teacher_tokenizer, _ = load_tokenizer(teacher)
    _refuse_different_tokens(teacher.name, teacher_tokenizer, tokenizer)
    if max(teacher.vocab_size, len(teacher_tokenizer)) < student.vocab_size:
        raise Refusal(
            f"The teacher {teacher.name} has logits for only {teacher.vocab_size:,} token ids, but the student has "
            f"{student.vocab_size:,}. Choose a teacher whose vocab_size is at least the student's."
        )
    if teacher.identity() == student.identity():
        raise Refusal(
            f"The teacher {teacher.name} has the same weights as the student itself, so there is nothing to learn. "
            "Choose another --teacher_model_name_or_path."
        )


def _refuse_different_tokens(
    teacher_name: str, teacher_tokenizer: PreTrainedTokenizerBase, student_tokenizer: PreTrainedTokenizerBase
) -> None:
    """Refuse a teacher unless each id is the same token as for the student. Their probabilities are compared by id."""
    teacher_tokens = {token_id: token for token, token_id in teacher_tokenizer.get_vocab().items()}
    student_tokens = {token_id: token for token, token_id in student_tokenizer.get_vocab().items()}
    all_ids = teacher_tokens.keys() | student_tokens.keys()
    differing = [token_id for token_id in all_ids if teacher_tokens.get(token_id) != student_tokens.get(token_id)]
    if differing:
        first = min(differing)
        raise Refusal(
            f"The teacher {teacher_name} has different tokens than the student: {len(differing):,} ids differ. For "
            f"example, id {first} is {teacher_tokens.get(first)!r} for the teacher and {student_tokens.get(first)!r} "
            "for the student. Choose a teacher that has the student's tokenizer. Or write the teacher's answers with "
            "`recipes generate`, and train on them with `recipes sft`."
        )
