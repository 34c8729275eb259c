"""Recognise the rows that a model was trained on, by the prompt hashes (fingerprints) that are saved with the model."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from recipes.compat.prompts import legacy_fingerprints
from recipes.data.prompt_identity import comparable_text
from recipes.data.types import Example


def trained_locations(examples: Iterable[Example], fingerprints: np.ndarray, trained_system_prompt: str) -> set[str]:
    """Return the locations of the examples whose prompt a model was trained on.

    `fingerprints` are the hashes of the model's train prompts, and `trained_system_prompt` is its system prompt.
    """
    candidate_hashes = []
    location_of_candidate = []
    for example in examples:
        hashes = _possible_fingerprints(example, trained_system_prompt)
        candidate_hashes += hashes
        location_of_candidate += [example.location] * len(hashes)

    matches = np.isin(np.array(candidate_hashes, np.uint64), fingerprints)
    return {location for location, is_match in zip(location_of_candidate, matches, strict=True) if is_match}


def _possible_fingerprints(example: Example, trained_system_prompt: str) -> list[int]:
    """Return every hash under which a run of any release may have recorded the example's prompt."""
    prompt = example.prompt_identity
    system_prompts = [prompt.system]
    gets_trained_system_prompt = comparable_text(prompt.system) in ("", comparable_text(trained_system_prompt))
    if gets_trained_system_prompt:
        # In training, that system prompt was either in the rows, and so in their hashes, or came from a setting.
        system_prompts = list({prompt.system, "", trained_system_prompt})

    hashes = [replace(wording, system=system).id for wording in prompt.wordings() for system in system_prompts]
    return hashes + legacy_fingerprints(example, system_prompts)
