"""The commands that score a file of model outputs. They do not import torch."""

from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

import interp
from interp.cli.options import TABLE_HELP, Command, OutputField, Split
from interp.cli.output import format_json, print_scores


@dataclass(kw_only=True)
class Chair(Command):
    """Score a file of captions with CHAIR, recall, length and loop rate."""

    captions: Annotated[str, Argument(help=TABLE_HELP)]
    truth: Annotated[str, Option(help="A COCO directory, or a JSON map of image id to classes.")]
    split: Split = None
    field: OutputField = None
    image_field: Annotated[str | None, Option(help="The field that contains the COCO id.")] = None
    breaks: Annotated[
        bool, Option("--breaks", help="Score the text before and after the first line break.")
    ] = False

    def run(self) -> None:
        captions = interp.read_captions(
            self.captions, field=self.field, image_field=self.image_field
        )
        result = interp.chair(captions, interp.load_truth(self.truth, self.split))
        segments = result.split_at_line_break() if self.breaks else {}
        segment_scores = {name: segment.scores for name, segment in segments.items()}
        if self.as_json:
            print(format_json({**result.scores, **segment_scores}))
            return
        print_scores(result.scores)
        for name, scores in segment_scores.items():
            print(f"\n{name}")
            print_scores(scores)


@dataclass(kw_only=True)
class Pope(Command):
    """Score a file of answers to POPE's questions."""

    answers: Annotated[str, Argument(help=TABLE_HELP)]
    questions: Annotated[
        str | None,
        Option(metavar="PATH", help="A question file or directory. Default: the answers' labels."),
    ] = None
    subset: Annotated[str | None, Option(help="Score only this subset, such as random.")] = None
    field: OutputField = None
    no_normalize: Annotated[
        bool, Option("--no-normalize", help="Parse exactly as the authors' script does.")
    ] = False

    def run(self) -> None:
        scores_by_subset = interp.score_answers(
            self.answers,
            interp.read_subsets(self.questions) if self.questions else None,
            subset=self.subset,
            field=self.field,
            normalize=not self.no_normalize,
        )
        has_subsets = len(scores_by_subset) > 1
        if self.as_json:
            first_scores = next(iter(scores_by_subset.values()))
            print(format_json(scores_by_subset if has_subsets else first_scores))
            return
        for index, (name, scores) in enumerate(scores_by_subset.items()):
            if has_subsets:
                print(f"\n{name}" if index else name)
            print_scores(scores)
