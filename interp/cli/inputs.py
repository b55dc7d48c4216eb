"""The options that select a command's images and prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import interp
from interp.cli.options import ModelCommand, Split, Truth

_HUB_PREFIX = "hf:"


@dataclass(kw_only=True)
class DataCommand(ModelCommand):
    """A command that runs a model on a data source."""

    images: Annotated[
        str,
        Argument(
            help="A COCO directory; a directory of images; one image; a JSON Lines, CSV or Parquet "
            "file; a saved dataset; or hf:NAME or hf:NAME:CONFIG, a Hugging Face dataset."
        ),
    ]
    limit: Annotated[
        int | None, Option(metavar="N", help="Use a fixed sample of COCO, or else the first N.")
    ] = None
    split: Split = None
    truth: Truth = None
    prompt: Annotated[str, Option(help="The prompt for every image.")] = interp.CAPTION_PROMPT
    image_column: Annotated[
        str | None, Option(metavar="NAME", help="A table's images, or none for text only.")
    ] = None
    prompt_column: Annotated[
        str | None, Option(metavar="NAME", help="A table's prompts, or none.")
    ] = None
    objects_column: Annotated[
        str | None,
        Option(metavar="NAME", help="A table's lists of the COCO classes in each image."),
    ] = None
    image_directory: Annotated[
        str | None, Option(metavar="DIR", help="The base of a table's relative image paths.")
    ] = None
    allow_missing_images: Annotated[
        bool, Option("--allow-missing-images", help="Run rows without an image as text only.")
    ] = False

    def load_inputs(self) -> Any:
        """Return a `Coco`, a list of image paths or a list of examples, all validated."""
        from interp.data.arguments import normalize_examples

        if self.limit is not None and self.limit < 1:
            raise ValueError(f"--limit must be 1 or more, got {self.limit}.")
        inputs = self._load_source()
        if isinstance(inputs, interp.Coco) and self.limit:
            inputs = inputs.sample(min(self.limit, len(inputs)))
        inputs = inputs[: self.limit]
        normalize_examples(inputs, self.prompt)
        return inputs

    def _load_source(self) -> Any:
        from interp.data.sources import is_table

        if self.images.startswith(_HUB_PREFIX):
            from datasets import load_dataset

            name, _, config = self.images.removeprefix(_HUB_PREFIX).partition(":")
            return self._load_table(load_dataset(name, config or None, split=self.split))
        path = Path(self.images).expanduser()
        if not path.exists():
            raise FileNotFoundError(
                f"{path} does not exist. Pass an image, a directory, a table or {_HUB_PREFIX}NAME."
            )
        if is_table(path) or self.image_column or self.prompt_column or self.objects_column:
            if self.split:
                raise ValueError(f"--split does not apply to {path}. Pass the split's own path.")
            return self._load_table(path)
        if (path / "annotations").is_dir() or self.split or self.truth:
            return interp.load_coco(path, self.split, truth=self.truth)
        return interp.list_photos(path) if path.is_dir() else [path]

    def _load_table(self, source: Any) -> Any:
        if self.truth:
            raise ValueError("--truth applies only to a COCO directory. Use --objects-column.")
        options = self.get_set_options(
            "image_column", "prompt_column", "objects_column", "image_directory"
        )
        if self.prompt != interp.CAPTION_PROMPT:
            options.setdefault("prompt_column", "none")
        options |= {name: None for name, value in options.items() if value.lower() == "none"}
        return interp.load_examples(
            source, allow_missing_images=self.allow_missing_images, **options
        )
