"""`--max_prompt_length`, for recipes whose rows have a prompt and whole answers to it."""

from dataclasses import dataclass

from recipes.config.values import setting
from recipes.core.hooks import RecipeArguments


@dataclass
class PromptArguments(RecipeArguments):
    # It needs no hooks: the recipe's `Format` has a field of this name, which is filled from the setting.
    max_prompt_length: int | None = setting(
        None, "Truncate longer prompts to this many tokens, keeping their end.", "positive"
    )
