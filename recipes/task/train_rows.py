"""Recognise the rows that a model was trained on, by the fingerprints that are stored with it."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from recipes.compat.prompts import earlier_fingerprints
from recipes.data.prompt_identity import comparable
from recipes.data.types import Example


def trained_locations(examples: Iterable[Example], fingerprints: np.ndarray, trained_system_prompt: str) -> set[str]:
    """Return the locations of the examples whose prompt is among a model's `fingerprints`."""
    locations = []
    candidates = []
    for example in examples:
        prompt = example.prompt_identity
        system_prompts = [prompt.system]
        if comparable(prompt.system) in ("", comparable(trained_system_prompt)):
            # The model is shown its own system prompt. In training, that was in the rows or came from a setting.
            system_prompts = list({prompt.system, "", trained_system_prompt})
        ids = [replace(wording, system=system).id for wording in prompt.wordings() for system in system_prompts]
        ids += earlier_fingerprints(example, system_prompts)
        candidates += ids
        locations += [example.location] * len(ids)
    is_trained = np.isin(np.array(candidates, np.uint64), fingerprints)
    return {location for location, is_match in zip(locations, is_trained, strict=True) if is_match}
