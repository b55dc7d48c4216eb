"""The study in docs/study.md: both papers and five decoding methods, on SmolVLM-500M.

Latents are mined on the first group of `coco.split(300, 100)`, settings are tuned on the second,
and the third is only scored. All captions are cached, so an interrupted run resumes.
"""

import argparse
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pandas as pd
import study_tables as tables

import interp
from interp.demo import assets
from interp.utils.storage import get_cache_directory

OPTIONS = {"max_new_tokens": 256}
SKIP_CONDITIONS = {
    "MiHO": interp.SkipNewline(),
    "MiHI": interp.Method(prompt=interp.ONE_PARAGRAPH["P1"]),
    **{f"Attack-{k}": interp.ParagraphBreak(after=k) for k in (1, 2, 3)},
}
DECODING_CONDITIONS = {
    "Beam": interp.Beam(),
    "DoLa": interp.DoLa(repetition_penalty=1),
    "VCD": interp.VCD(),
    "CODE": interp.CODE(description_tokens=256),
    "OPERA": interp.OPERA(candidates=1, threshold=25),
}
LAYERS, GAMMAS = (8, 16, 24), (0.1, 0.2)


class Study:
    """Each `run_<section>` method yields (title, table) pairs. `--parts` selects the sections."""

    def __init__(self, args):
        self.args, self.model = args, assets.load_model("float32")
        coco = interp.load_coco(args.data, truth=args.truth)
        self.train_images, self.tuning_images, self.test_images = coco.split(300, 100)

    def compare_and_save(self, name, images, conditions, **options):
        result = interp.compare(self.model, images, conditions, **OPTIONS, **options)
        result.save(self.args.out / f"{name}.json")
        return result

    @cached_property
    def mining_result(self):
        """The SAE, mentions and scores for the `position` with the higher held-out AUROC."""
        sae, candidates = interp.load_sae(assets.SAE_FOLDER), []
        store = interp.store_activations(self.model, self.train_images, assets.LAYER, **OPTIONS)
        for position in ("predict", "hold"):
            mentions = interp.collect_mentions(self.model, store, assets.LAYER, position=position)
            candidates.append((sae, mentions, interp.score_latents(sae, mentions)))
        return max(candidates, key=lambda candidate: sum(candidate[2].held_out_auroc.values()))

    @cached_property
    def untuned_ssl(self):
        sae, _, scores = self.mining_result
        return interp.SSL(*sae.W_dec[[scores.hallucinated, scores.faithful]], assets.LAYER)

    def sweep_layers(self, images):
        return interp.sweep_layers(
            self.model, images, self.untuned_ssl, LAYERS, strengths=GAMMAS, **OPTIONS
        )

    @cached_property
    def tuned_ssl(self):
        """The SSL with the lowest CHAIR_S on the tuning images, among unflagged ones if any."""
        row = self.sweep_layers(self.tuning_images).rank_by_point_estimate("chair_s").iloc[0]
        return self.untuned_ssl.replace_layer(int(row["layer"])).replace_strength(row["strength"])

    @cached_property
    def ablations(self):
        return {
            "Reverse-SSL": self.tuned_ssl.reverse(),
            "fixed alpha": replace(self.tuned_ssl, norm_scaled=False),
        }

    @cached_property
    def ssl_result(self):
        return self.compare_and_save(
            "ssl", self.test_images, {"SSL": self.tuned_ssl}, controls=self.mining_result[1]
        )

    def run_tuning(self):
        yield "Validation", interp.validate_latents(*self.mining_result).table
        sweep = self.sweep_layers(self.tuning_images)
        yield f"Sweep, which chose {self.tuned_ssl}", tables.build_score_table(sweep)

    def run_skip(self):
        baseline = self.compare_and_save("baseline", self.test_images, {}).chair["baseline"]
        yield "Around the first break", tables.build_break_table(baseline)
        yield "At the same position", tables.build_position_table(baseline)
        result = self.compare_and_save("skip", self.test_images, SKIP_CONDITIONS)
        yield r"Skip \n", tables.build_score_table(result)
        yield "At equal length", tables.build_equal_length_table(result)

    def run_ssl(self):
        yield "SSL", tables.build_score_table(self.ssl_result)
        result = self.compare_and_save("ablations", self.test_images, self.ablations)
        yield "Ablations", tables.build_score_table(result)

    def run_decoders(self):
        images = self.test_images[: self.args.decoders]
        result = self.compare_and_save("decoders", images, DECODING_CONDITIONS)
        yield "Decoding", tables.build_score_table(result)

    def run_pope(self):
        images, conditions = self.test_images, {"SSL": self.tuned_ssl}
        result = interp.ask_pope(self.model, images, conditions, max_new_tokens=8)
        yield "POPE", tables.build_pope_table(result)


SECTIONS = ("tuning", "skip", "ssl", "decoders", "pope")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help="a COCO directory")
    add("--truth", help="a JSON map of image id to classes")
    add("--parts", nargs="+", choices=SECTIONS, default=SECTIONS)
    add(
        "--decoders", type=int, default=40, metavar="N", help="image count for the decoding methods"
    )
    add("--out", type=Path, default=get_cache_directory() / "study")
    return parser.parse_args(argv)


if __name__ == "__main__":
    study = Study(parse_arguments())
    for section in study.args.parts:
        for title, table in getattr(study, f"run_{section}")():
            print(f"\n## {title}\n\n{tables.format_markdown(pd.DataFrame(table))}", flush=True)
