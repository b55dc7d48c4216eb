"""Refuse an edit that can touch no position of a sequence."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from interp.backbones.prompts import Prompt
from interp.core.tokens import Role
from interp.interventions.condition import Condition, SiteEdit
from interp.interventions.token_selector import TokenSelector


def validate_positions(condition: Condition, prompt: Prompt, new_token_count: int) -> None:
    """Raise unless each edit can touch `prompt` or the `new_token_count` positions after it."""
    stop = len(prompt) + new_token_count
    for item in condition.position_dependent_edits:
        # A replayed text may have ended before the positions that an edit selects.
        is_truncated = len(prompt) > prompt.prompt_length and item.selector.selects_any_generated
        positions, description = (
            _select_layout(item.selector, prompt, stop),
            f"{item.edit!r} selects",
        )
        sequence = f"{prompt} and up to {new_token_count} new tokens"
        if is_truncated and len(positions) < item.row_count:
            continue
        if not len(positions) or item.row_count not in (1, len(positions)):
            expected = item.row_count if item.row_count > 1 else "at least 1"
            raise ValueError(
                f"{description} {len(positions)} positions of {sequence}, but needs {expected}. "
                "Change its tokens."
            )
        if not is_truncated and not _has_visible_key(item, condition, prompt, positions[-1]):
            raise ValueError(
                f"{description} 0 keys at or before its queries in {sequence}. Change or swap its "
                "queries and keys."
            )


def validate_prompt_tokens(condition: Condition, token_ids: Collection[int]) -> None:
    """Raise if a selector of prompt positions needs a token that is not among `token_ids`.

    `token_ids` are those of all the prompts of a call, since some prompts may lack the token.
    """
    for selector in condition.selectors:
        for required_ids in (selector.token_ids, selector.after):
            if (
                selector.roles == (Role.PROMPT,)
                and required_ids
                and set(required_ids).isdisjoint(token_ids)
            ):
                raise ValueError(
                    f"{selector} selects no position: no prompt has those tokens. A token's text "
                    'includes the space before it, as in " dog".'
                )


def _select_layout(selector: TokenSelector, prompt: Prompt, stop: int) -> Int[np.ndarray, "pos"]:
    """Return the positions that `selector` would select if every token id matched."""
    if selector.reads_token_ids:
        selector = replace(selector, token_ids=None, after=None)
    return np.flatnonzero(selector.select(prompt, (), 0, stop))


def _has_visible_key(item: SiteEdit, condition: Condition, prompt: Prompt, last_query: int) -> bool:
    if item.key_bit is None:
        return True
    return len(_select_layout(condition.key_selectors[item.key_bit], prompt, last_query + 1)) > 0
