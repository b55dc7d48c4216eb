"""The commands that train an SAE and rank its latents."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import interp
from interp.cli.inputs import DataCommand
from interp.cli.paths import create_writable_directory, reserve_output_path


@dataclass(kw_only=True)
class TrainSae(DataCommand):
    """Train an SAE on one hook point of a model during generation."""

    layer: Annotated[int | None, Option(help="The block, for a hook point that has one.")] = None
    hook: Annotated[str, Option(help="Such as mlp_out, z, vision.resid_post.")] = "resid_post"
    out: Annotated[str, Option(metavar="DIR", help="A new or empty output directory.")]
    d_sae: Annotated[int | None, Option(help="The number of latents.")] = None
    k: Annotated[int | None, Option(help="The number of active latents per position.")] = None
    epochs: Annotated[int | None, Option(help="The number of passes over the activations.")] = None

    def run(self) -> None:
        import pandas as pd

        from interp.core.hook_sites import resolve_hook_name

        resolve_hook_name(self.hook, self.layer)
        recipe = self.get_set_options("d_sae", "k", "epochs")
        interp.Recipe(**recipe)
        inputs, options = self.load_inputs(), self.build_run_options()
        output_directory = Path(self.out).expanduser()
        create_writable_directory(output_directory)
        if any(output_directory.iterdir()):
            raise ValueError(f"--out {output_directory} is not empty. Pass a new directory.")
        with redirect_stdout(io.StringIO()):
            sae = interp.train_sae(
                self.load_model(),
                inputs,
                self.layer,
                hook=self.hook,
                prompt=self.prompt,
                **recipe,
                **options,
            )
        sae.save_model(output_directory)
        table = pd.DataFrame.from_dict(sae.cfg.metadata.report or {}, orient="index")
        if self.as_json:
            print(table.rename_axis("role").reset_index().to_json(orient="records"))
        else:
            print(f"{table.round(1).to_string(na_rep='')}\n\nSaved in {output_directory}")


@dataclass(kw_only=True)
class Mine(DataCommand):
    """Rank an SAE's latents on captions of labelled images, and save SSL with the top two."""

    sae: Annotated[str, Option(help="A directory or a hub id.")]
    layer: Annotated[int | None, Option(help="Default: the layer in the SAE's metadata.")] = None
    position: Literal["predict", "hold"] = "predict"
    gamma: Annotated[float, Option(help="The strength of SSL.")] = 0.2
    out: Annotated[
        str | None, Option(metavar="FILE", help="The intervention file. Default: in the cache.")
    ] = None

    def run(self) -> None:
        from interp.core.hook_sites import get_recorded_name
        from interp.core.sae_encoding import get_sae_input_key, get_sae_site, validate_sae_model
        from interp.data.arguments import normalize_examples
        from interp.utils.validation import validate_finite_float

        inputs, options = self.load_inputs(), self.build_run_options()
        if not all(isinstance(x.image, interp.CocoSample) for x in normalize_examples(inputs)):
            raise ValueError("mine needs labels. Pass a COCO directory, or --objects-column.")
        sae = interp.load_sae(self.sae)
        if self.layer is not None and not sae.cfg.metadata.hook_name:
            sae.cfg.metadata.hook_name = get_recorded_name(self.layer)
        input_name = get_recorded_name(get_sae_input_key(sae))
        output_hook, output_layer = get_sae_site(sae) or ("resid_post", None)
        if self.layer not in (None, output_layer):
            raise ValueError(
                f"The SAE was trained on {sae.cfg.metadata.hook_name}, not in --layer "
                f"{self.layer}. Omit --layer."
            )
        gamma = validate_finite_float("--gamma", self.gamma)
        with reserve_output_path(self.out, self.cache_dir, "ssl.safetensors") as path:
            model = self.load_model()
            validate_sae_model(sae, model)
            mentions = interp.collect_mentions(
                model,
                inputs,
                hook=input_name,
                position=self.position,
                prompt=self.prompt,
                **options,
            )
            scores = interp.score_latents(sae, mentions)
            directions = sae.W_dec[scores.hallucinated], sae.W_dec[scores.faithful]
            ssl = interp.SSL(*directions, output_layer, gamma, hook=output_hook)
            interp.save_interventions(ssl, path)
        extreme_rows = scores.table.drop(scores.table.index[5:-5])
        if self.as_json:
            print(extreme_rows.to_json(orient="records"))
        else:
            table = extreme_rows.round(1).to_string(index=False)
            print(f"{mentions}\n{scores}\n\n{table}\n\nSaved as {path}")
