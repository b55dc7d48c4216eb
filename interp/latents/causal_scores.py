"""Score latents by their estimated causal effect on hallucinated and on faithful mentions."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from interp.core.hook_sites import get_site_name
from interp.core.sae_encoding import get_sae_output_name, get_sae_site

_MENTION_KEY = ["image_id", "generation_index", "token_index"]
_COLUMNS = [*_MENTION_KEY, "hallucinated", "component", "index", "hook_name", "sae"]


def select_latent_effects(sae: Any, effects: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a result of `attribute_mentions` that belong to `sae`."""
    if not isinstance(effects, pd.DataFrame) or not set(_COLUMNS) <= set(effects.columns):
        raise ValueError(f"effects must come from attribute_mentions, with the columns {_COLUMNS}.")
    hook_name = get_sae_output_name(sae)
    if hook_name == sae.cfg.metadata.hook_name and (site := get_sae_site(sae)):
        hook_name = get_site_name(*site)
    rows = effects[effects["sae"].notna() & (effects["hook_name"] == hook_name)]
    if rows["sae"].nunique() != 1 or rows["index"].max() >= sae.cfg.d_sae:
        raise ValueError(
            f"effects must have the rows of exactly one SAE of {sae.cfg.d_sae} latents at "
            f"{hook_name}. Pass this SAE to attribute_mentions, or select its rows by `sae`."
        )
    return rows


def compute_causal_scores(sae: Any, effects: pd.DataFrame) -> Float[np.ndarray, "d_sae"]:
    """Return each latent's mean support for hallucinated mentions minus that for faithful ones.

    Support is the negated effect of ablation, in nats. The result is NaN if a label is missing.
    """
    means = []
    for label in (True, False):
        rows = effects[effects["hallucinated"] == label]
        latents = rows[rows["component"] == "latent"]
        sums = np.bincount(latents["index"], -latents["estimated_effect"], sae.cfg.d_sae)
        means.append(sums / (len(rows[_MENTION_KEY].drop_duplicates()) or np.nan))
    return means[0] - means[1]
