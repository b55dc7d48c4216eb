"""Explain one hallucinated word, test its ablation on all images, and write one HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from interp.attribution.tokens import attribute
from interp.data.coco import Coco, load_coco
from interp.data.images import validate_labelled_images
from interp.demo import assets
from interp.demo.explanation import Explanation, describe_finding, explain_target, select_target
from interp.engine.requests import Generation
from interp.experiments.compare import compare
from interp.experiments.report import report
from interp.experiments.result import Result
from interp.hooked_vlm.model import HookedVLM
from interp.interventions.base import Intervention
from interp.interventions.latents import Ablate
from interp.interventions.steer import SSL
from interp.latents.indexing import index_latents
from interp.latents.labelling.label import label_latents
from interp.latents.mentions import collect_mentions
from interp.latents.scores import score_latents
from interp.sae.load import load_sae
from interp.utils.storage import PathLike, validate_file_extension
from interp.utils.validation import validate_integer
from interp.views.attribution import view_attribution
from interp.views.conditions import view_conditions
from interp.views.page import View
from interp.views.tokens import view_tokens

_PROMPT = "Describe this scene, including every object that you can see."
"""With the default prompt, the model names no absent object in the bundled images."""
_EVALUATION_IMAGE_COUNT = 5
_GAMMA = 0.2
_MAX_NEW_TOKENS = 80
_MINING_MAX_NEW_TOKENS = 256
_DISPLAYED_TOKEN_COUNT = 3


class DemoOutput(NamedTuple):
    """The finding as sentences, the comparison on all images, and the path of the page."""

    finding: list[str]
    result: Result
    path: Path


def run_demo(
    output_path: PathLike,
    coco_directory: PathLike | None,
    split: str | None,
    mining_image_count: int,
) -> DemoOutput:
    """Run the demo and write its page.

    Args:
        output_path: The HTML file to write.
        coco_directory: A COCO directory, split into disjoint mining and evaluation images. SSL on
            the mined latents is then added to the comparison. If None, the bundled images are used.
        split: The split of `coco_directory`.
        mining_image_count: The maximum number of images to mine.

    Returns:
        The finding, the comparison and the path of the page.

    Raises:
        ValueError: If `output_path` is a directory, or `coco_directory` has too few images.
    """
    output_path = Path(validate_file_extension(output_path, ".html")).expanduser().absolute()
    if output_path.is_dir():
        raise ValueError(
            f"--out {output_path} is a directory. Pass a file name, such as demo.html."
        )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    mining_images, images = (
        _split_images(coco_directory, split, mining_image_count)
        if coco_directory
        else (None, assets.photos())
    )
    model, sae = assets.load_model(), load_sae(assets.SAE_FOLDER)
    conditions: dict[str, list[Intervention]] = {}
    if mining_images:
        conditions["SSL"] = [_mine_ssl(model, sae, mining_images)]
    captions = model.generate(images, _PROMPT, max_new_tokens=_MAX_NEW_TOKENS, record=assets.LAYER)
    explanation, sections = None, {}
    if target := select_target(captions):
        explanation = explain_target(model, sae, target, _MAX_NEW_TOKENS)
        sections = _build_sections(model, sae, captions, explanation)
        conditions["top latents"] = [Ablate(sae, explanation.main_row.top.latents)]
    result = compare(model, images, conditions, _PROMPT, max_new_tokens=_MAX_NEW_TOKENS)
    finding = describe_finding(explanation)
    page = View.render(
        "demo.html",
        f"Why did the model write “{target.word}”?" if target else "interp demo",
        finding=finding,
        model_name=assets.MODEL,
        dtype=str(model.cfg.dtype).removeprefix("torch."),
        layer=assets.LAYER,
        prompt=_PROMPT,
        max_new_tokens=_MAX_NEW_TOKENS,
        explanation=explanation,
        result=result,
        report=report(result),
        mining_image_count=len(mining_images) if mining_images else None,
        credits=None if coco_directory else assets.get_image_credits(),
        **sections,
    )
    return DemoOutput(finding, result, page.save(output_path))


def _build_sections(
    model: HookedVLM, sae: Any, captions: Sequence[Generation], explanation: Explanation
) -> dict[str, Any]:
    """Return the template's table of named latents, and its views."""
    caption, effects, top = (
        explanation.target.caption,
        explanation.effects,
        explanation.main_row.top,
    )
    index = index_latents(model, sae, captions)
    label_latents(model, index, top.latents, images=captions, example_count=4, control_count=1)
    latents = []
    for row in explanation.top_rows.to_dict("records"):
        latent = row["index"]
        patches = effects.get_position_effects(row).query("role == 'image'")
        tokens = index.tokens(latent)
        strong_tokens = tokens["token"][tokens["value"] >= tokens["value"].max() / 2]
        latents.append(
            {
                "latent": latent,
                "label": index.get_label(latent),
                "top_tokens": strong_tokens.unique()[:_DISPLAYED_TOKEN_COUNT].tolist(),
                "promoted_tokens": index.promoted(latent, _DISPLAYED_TOKEN_COUNT)["token"].tolist(),
                "effect": row["estimated_effect"],
                "image_effect": patches["estimated_effect"].sum(),
                "patch_activation": patches["activation"].max(),
            }
        )
    visual_first = sorted(latents, key=lambda row: -row["patch_activation"])
    return {
        "latents": latents,
        "ablation_view": view_conditions(
            model, {"original": caption, f"top {len(top.latents)} latents ablated": top.output}
        ),
        "latent_view": view_tokens(model, caption, sae, [row["latent"] for row in visual_first]),
        "patch_view": view_attribution(attribute(model, caption, tokens=effects.token_index)),
    }


def _mine_ssl(model: HookedVLM, sae: Any, images: Coco) -> SSL:
    mentions = collect_mentions(model, images, assets.LAYER, max_new_tokens=_MINING_MAX_NEW_TOKENS)
    scores = score_latents(sae, mentions)
    return SSL(sae.W_dec[scores.hallucinated], sae.W_dec[scores.faithful], assets.LAYER, _GAMMA)


def _split_images(
    coco_directory: PathLike, split: str | None, mining_image_count: int
) -> tuple[Coco, Coco]:
    """Return disjoint mining and evaluation images."""
    coco = load_coco(coco_directory, split)
    if len(coco) <= _EVALUATION_IMAGE_COUNT:
        raise ValueError(
            f"The demo needs more than {_EVALUATION_IMAGE_COUNT} images, and {coco_directory} has "
            f"{len(coco)}."
        )
    mining_image_count = min(
        validate_integer("--mine", mining_image_count, low=1), len(coco) - _EVALUATION_IMAGE_COUNT
    )
    mining_images, evaluation_images, _ = coco.split(mining_image_count, _EVALUATION_IMAGE_COUNT)
    return validate_labelled_images(mining_images), validate_labelled_images(evaluation_images)
