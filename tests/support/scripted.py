"""Have every local model write the answers that a test gives it, in this package's loop and in TRL's alike."""

import torch
from transformers import GenerationMixin, StoppingCriteriaList

from trainers import generation

_UNSCRIPTED = GenerationMixin.generate


def script_answers(monkeypatch, tokenizer, reply):
    """Replace transformers' `generate`, and return a list that collects the text of each prompt that it answers.

    `reply` gets a prompt's text, and returns the answer as text or as tokens, without its end. If it returns None, the
    model answers that batch itself. As in transformers, the length limit and the stopping criteria apply.
    """
    asked = []

    def generate(model, input_ids, **options):
        is_token = options.get("attention_mask", torch.ones_like(input_ids)).bool()
        prompts = [tokenizer.decode(row[mask]) for row, mask in zip(input_ids, is_token, strict=True)]
        answers = [reply(prompt) for prompt in prompts]
        if None in answers:
            return _UNSCRIPTED(model, input_ids, **options)
        asked.extend(prompts)

        all_ids = [tokenizer.encode(answer) if isinstance(answer, str) else answer for answer in answers]
        max_new_tokens = options.get("max_new_tokens") or options["generation_config"].max_new_tokens
        rows = [[*ids, tokenizer.eos_token_id][:max_new_tokens] for ids in all_ids]
        return _write(input_ids, rows, tokenizer.pad_token_id, options.get("stopping_criteria", []))

    monkeypatch.setattr(GenerationMixin, "generate", generate)
    # `generate` isn't given a prefix that prompts share, and `reply` needs all of a prompt.
    monkeypatch.setattr(generation, "_plan_prefixes", lambda model, prompts, *_: [()] * len(prompts))
    return asked


def _write(input_ids, rows, pad_token_id, stopping_criteria):
    """Return the prompts followed by their rows, which are added one token at a time until each has been stopped."""
    criteria = StoppingCriteriaList(stopping_criteria)
    while any(rows):
        new_tokens = torch.tensor([[row[0] if row else pad_token_id] for row in rows])
        input_ids = torch.cat([input_ids, new_tokens], 1)
        rows = [[] if is_stopped else row[1:] for row, is_stopped in zip(rows, criteria(input_ids, None), strict=True)]
    return input_ids
