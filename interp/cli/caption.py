"""The command that generates texts."""

import json
from dataclasses import dataclass
from typing import Annotated

from typer import Option

import interp
from interp.cli.conditions import CONDITION_HELP, parse_condition
from interp.cli.inputs import DataCommand
from interp.cli.paths import reserve_output_path


@dataclass(kw_only=True)
class Caption(DataCommand):
    """Caption images or answer a table's prompts, and write a file that CHAIR scripts read."""

    condition: Annotated[str | None, Option("--with", help=CONDITION_HELP)] = None
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="A .jsonl, .json, .csv or .tsv file. Default: in the cache."),
    ] = None

    def run(self) -> None:
        from interp.data.arguments import normalize_examples
        from interp.data.captions import get_image_fields, validate_caption_path, write_captions
        from interp.experiments.methods import run_methods

        validate_caption_path(self.out or "")
        method = parse_condition(self.condition) if self.condition else interp.Method()
        examples = normalize_examples(self.load_inputs(), self.prompt)
        options = interp.RunOptions(**self.build_run_options())
        has_prompts = any(example.prompt != self.prompt for example in examples)
        with reserve_output_path(self.out, self.cache_dir, "captions.jsonl") as path:
            [generations] = run_methods(self.load_model(), examples, {"": method}, options).values()
            records = [
                get_image_fields(example.image)
                | ({"prompt": example.prompt} if has_prompts else {})
                | {"caption": generation.text}
                for example, generation in zip(examples, generations, strict=True)
            ]
            write_captions(records, path)
        if self.as_json:
            print(json.dumps(records))
            return
        for record in records[:3]:
            text = "\n".join(map(str, record.values()))
            print("".join(char for char in text if char.isprintable() or char.isspace()) + "\n")
        print(f"Saved {len(records)} captions as {path}")
