"""Interactive view of the attribution scores of each generated token."""

from interp.attribution.tokens import Attribution
from interp.latents.words import find_word_starts
from interp.views.heatmap import Series, build_shading, render_heatmap
from interp.views.page import View
from interp.views.sequence import build_sequence_layout

_MAX_SCORE_COUNT = 36_000
"""Score limit per view. Above it, each token keeps only its top-k image and text scores."""
METHOD_DESCRIPTIONS = {
    "gradient": "Gradient times input: each position's contribution to the outlined token's logit.",
    "integrated_gradients": (
        "Integrated gradients: each position's share of the outlined token's logit, relative to "
        "mean embeddings."
    ),
    "occlusion": (
        "Occlusion: the decrease of the outlined token's logit when a patch is set to the mean."
    ),
    "attention": (
        "Attention from the position before the outlined token, averaged over heads and layers."
    ),
    "relative_attention": (
        "Attention from the position before the outlined token, minus its mean over the text."
    ),
}


def view_attribution(attribution: Attribution) -> View:
    """Render attribution scores. Clicking a generated word displays its scores.

    Image patches and text tokens have separate color scales.

    Args:
        attribution: The result of `attribute`.

    Returns:
        The view, with one button per attribution method.

    Raises:
        TypeError: If `attribution` is not an `Attribution`.
    """
    if not isinstance(attribution, Attribution):
        raise TypeError(
            "attribution must be the result of interp.attribute(model, generation), got "
            f"{type(attribution).__name__}."
        )
    generation, tokens = attribution.generation, attribution.tokens
    layout = build_sequence_layout(
        generation.image, attribution.sequence, attribution.pieces, len(generation.token_ids)
    )
    start = layout.prompt_length
    top_k = max(4, _MAX_SCORE_COUNT // (2 * len(tokens) * len(attribution.scores)))
    latent_notes = _describe_latents(attribution)
    series = []
    for method, scores in attribution.scores.items():
        shadings = {}
        for token, row in zip(tokens, scores, strict=True):
            note = latent_notes.get(token, "")
            if method == "integrated_gradients" and token in attribution.integration_errors:
                error = attribution.integration_errors[token]
                note = f"Not converged: the sum is off by {error:+.2g} logits. {note}"
            shadings[start + token] = build_shading(
                layout, row[: start + token], top_k=top_k, note=note
            )
        series.append(Series(method.replace("_", " "), METHOD_DESCRIPTIONS[method], shadings))
    attributed = set(tokens)
    queries = {
        start + index: start + (index if index in attributed else word_start)
        for index, word_start in enumerate(find_word_starts(attribution.pieces[start:]))
        if attributed & {index, word_start}
    }
    priorities = {"hallucinated": 0, "faithful": 1}
    initial_token = min(
        (token for token in layout.tokens if token.position - start in attributed),
        key=lambda token: priorities.get(token.annotation, 2),
    )
    return render_heatmap("Attribution", layout, series, queries, initial_token.position)


def _describe_latents(attribution: Attribution) -> dict[int, str]:
    """Return a sentence on the latents' direct effects for each attributed token."""
    if attribution.latents is None:
        return {}
    return {
        token: "Latents at the position before it, with their direct effect on its logit: "
        + ", ".join(f"{row.latent} ({row.logit:+.2g})" for row in rows.itertuples())
        for token, rows in attribution.latents.groupby("token")
    }
