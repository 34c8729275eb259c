"""Find out whether preference pairs mostly prefer the longer answer, or the shorter one."""

import math

from recipes.audits.rows import LENGTH, Finding, Row

_BIASED_SHARE = 0.65  # In unbiased data, the longer answer wins half the time.
_SIGN_TEST_AT_ONE_PERCENT = 1.3  # the least value of (share - 0.5) * sqrt(pairs) that is unlikely to be chance
_LEAST_LENGTH_RATIO = 1.5


def length_bias(rows: list[Row]) -> tuple[list[Finding], list[str]]:
    """Return a remark on how often length decides. If it does too often, also return the pairs that differ most."""
    ratios = [max(len(row.answers[0]), 1) / max(len(row.answers[1]), 1) for row in rows]  # chosen over rejected
    unequal_pairs = sum(ratio != 1 for ratio in ratios)
    if not unequal_pairs:
        return [], []

    share_of_longer = sum(ratio > 1 for ratio in ratios) / unequal_pairs
    side = "longer" if share_of_longer >= 0.5 else "shorter"
    share = max(share_of_longer, 1 - share_of_longer)
    remark = (
        f"The {side} answer is chosen in {share:.0%} of the {unequal_pairs:,} pairs whose answers differ in length."
    )
    is_significant = (share - 0.5) * math.sqrt(unequal_pairs) >= _SIGN_TEST_AT_ONE_PERCENT
    if share < _BIASED_SHARE or not is_significant:
        return [], [remark]

    findings = []
    for row, ratio in zip(rows, ratios, strict=True):
        factor = ratio if side == "longer" else 1 / ratio
        if factor >= _LEAST_LENGTH_RATIO:
            findings.append(Finding(row, LENGTH, f"the chosen answer is {factor:.1f} times {side}", weight=factor))
    return findings, [f"{remark} A model may learn to prefer that length, instead of what you prefer."]
