"""Table view of the logit lens."""

from interp.attribution.lens import LogitLens
from interp.hooked_vlm.model import HookedVLM
from interp.views.page import View

_MAX_CELL_COUNT = 40_000


def view_lens(model: HookedVLM, lens: LogitLens) -> View:
    """Render the logit lens as a table with one row per position and one column per layer.

    Each cell has the top token, shaded by its probability. Its tooltip lists the top-k tokens.

    Args:
        model: The model whose vocabulary decodes the tokens.
        lens: The result of `logit_lens`.

    Returns:
        The view.

    Raises:
        ValueError: If the table would have more than 40,000 cells.
    """
    if (cell_count := lens.top_ids[..., 0].numel()) > _MAX_CELL_COUNT:
        raise ValueError(
            f"lens has {cell_count} cells, and the limit is {_MAX_CELL_COUNT}. Pass fewer layers "
            "or roles to logit_lens."
        )
    inputs = lens.table[: len(lens.positions)].to_dict("records")
    rows = [
        (
            record,
            [
                list(zip(model.vocabulary.decode_tokens(cell_ids), cell_probabilities, strict=True))
                for cell_ids, cell_probabilities in zip(row_ids, row_probabilities, strict=True)
            ],
        )
        for record, row_ids, row_probabilities in zip(
            inputs,
            *(tensor.transpose(0, 1).tolist() for tensor in (lens.top_ids, lens.top_probs)),
            strict=True,
        )
    ]
    return View.render("lens.html", "Logit lens", layers=lens.layers, rows=rows)
