"""Name the main score and the curves of a run of release 0.1.0, whose run_state.json has no `headline`."""

import re
from collections.abc import Mapping
from typing import Any

# Each recipe's main eval metric in that release, and whether a higher value is better.
_MAIN_METRICS = {
    "sft": ("perplexity", False),
    "clm": ("perplexity", False),
    "dpo": ("rewards/accuracies", True),
    "kto": ("rewards/margins", True),
    "reward": ("accuracy", True),
    "grpo": ("reward", True),
    "rloo": ("reward", True),
    "distill": ("divergence", False),
}
_OF_ANY_OTHER_RECIPE = ("loss", False)


def current_headline(
    state: Mapping[str, Any], settings: Mapping[str, Any], results: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a run's `headline`, given its run_state.json, its settings and its all_results.json.

    An older run has no `score_key`, so its score is never ranked against another run's.
    """
    if state.get("headline"):
        return state["headline"]

    metric, higher_is_better = _MAIN_METRICS.get(settings.get("recipe", ""), _OF_ANY_OTHER_RECIPE)
    curves = ["reward" if metric == "reward" else "loss", f"eval_{metric}"]
    for scorer in settings.get("metrics") or ():
        name = re.split(r"[:./]", scorer)[-1]  # A scorer's metric is named after its function, or its model's folder.
        if f"eval_{name}" in results:
            return {"metric": name, "higher_is_better": True, "score_key": None, "curves": [*curves, f"eval_{name}"]}
    return {"metric": metric, "higher_is_better": higher_is_better, "score_key": None, "curves": curves}
