"""The jobs that are timed beside transformers, each through `interp`'s public interface."""

import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from models import MEAN_LENGTH

import interp
from interp.metrics.objects import CLASSES

QUESTIONS = tuple(
    f"Is there a {name} in the image? Answer yes or no."
    for name in random.Random(0).sample(sorted(CLASSES), 18)
)


@dataclass(frozen=True)
class Job:
    """Generate a text for each image and question, under SSL or a sweep of it."""

    n_images: int
    max_new_tokens: int
    batch_sizes: tuple[int, ...]
    """The candidates for batched transformers, in texts."""
    questions: tuple[str, ...] = (interp.CAPTION_PROMPT,)
    n_layers: int = 0
    n_strengths: int = 0
    beams: int = 1
    min_new_tokens: int = 0
    """Only the baselines read it."""

    def run(self, model, images, ssl, **options):
        """Return every generation of the job. A sweep includes its unsteered baseline."""
        images, questions = map(list, zip(*self.get_examples(images[: self.n_images]), strict=True))
        options["max_new_tokens"] = self.max_new_tokens
        if self.beams > 1:
            options["decoding"] = interp.Beam(self.beams)
        if not (self.n_layers or self.n_strengths):
            return model.generate(images, questions, ssl, **options)
        # The time includes storing the results in an empty cache.
        options["cache_dir"] = tempfile.mkdtemp(dir=Path(images[0].path).parent)
        if self.n_layers:
            layers = [i * model.cfg.n_layers // self.n_layers for i in range(self.n_layers)]
            result = interp.sweep_layers(model, images, ssl, layers, questions, **options)
        else:
            gammas = [ssl.gamma * (i + 1) / self.n_strengths for i in range(self.n_strengths)]
            result = interp.sweep_strengths(model, images, ssl, gammas, questions, **options)
        return [output for outputs in result.generations.values() for output in outputs]

    def run_baseline(self, baseline, images, batch_size):
        """Return the token ids of one batch."""
        return baseline.generate(self, self.get_examples(images)[:batch_size])

    def get_examples(self, images):
        return [(image, question) for image in images for question in self.questions]


@dataclass(frozen=True)
class PrefillJob:
    """Run the model over each image and the caption prompt, generating nothing."""

    n_images: int
    batch_sizes: tuple[int, ...]
    """The candidates for batched transformers, in images."""


class ForwardJob(PrefillJob):
    """The logits of every position under SSL, in batches of the first of `batch_sizes`."""

    @torch.no_grad()
    def run(self, model, images, ssl):
        """Return the logits at each image's last position."""
        images, batch_size = list(images[: self.n_images]), self.batch_sizes[0]
        batches = (images[i : i + batch_size] for i in range(0, len(images), batch_size))
        return torch.cat([model(batch, interventions=ssl)[:, -1].clone() for batch in batches])

    def run_baseline(self, baseline, images, batch_size):
        examples = [(image, interp.CAPTION_PROMPT) for image in images[:batch_size]]
        return baseline.compute_logits(examples)[:, -1].clone()


class CaptureJob(PrefillJob):
    """An SAE's training data: the middle block's output at every position, on the CPU."""

    def run(self, model, images, ssl):
        """Return each image's activations."""
        layer = self._get_layer(model.hf_model)
        outputs = model.capture(images[: self.n_images], layer, progress=False)
        return [output.activations[layer] for output in outputs]

    def run_baseline(self, baseline, images, batch_size):
        examples = [(image, interp.CAPTION_PROMPT) for image in images[:batch_size]]
        return baseline.capture(examples, self._get_layer(baseline.hf_model))

    def _get_layer(self, hf_model):
        return len(hf_model.get_decoder().layers) // 2 - 1


CPU_JOBS = {
    "captions": Job(64, 512, (32, 64)),
    "sweep": Job(32, 256, (32, 64), n_layers=8),
    "strengths": Job(16, 256, (32, 64), n_strengths=8),
    "questions": Job(16, 4, (6, 18), QUESTIONS),
    "stream": Job(1, 512, (1,)),
    "four": Job(4, 128, (4,)),
    "beams": Job(6, 256, (6,), beams=5),
    "answers": Job(8, 4, (6, 18), QUESTIONS[:6], n_layers=8),
}
_GPU_BATCH_SIZES = (64, 96, 128)
GPU_JOBS = {
    "captions": Job(500, 512, _GPU_BATCH_SIZES),
    "sweep": Job(40, 512, _GPU_BATCH_SIZES, n_layers=32),
    "strengths": Job(200, 512, _GPU_BATCH_SIZES, n_strengths=8),
    "questions": Job(200, 4, (32, 64, 128), QUESTIONS),
    "stream": Job(1, MEAN_LENGTH, (1,)),
    "four": Job(4, MEAN_LENGTH, (4,)),
    "beams": Job(64, MEAN_LENGTH, (8, 16), beams=5),
    "answers": Job(16, 4, (32, 64, 128), QUESTIONS[:6], n_layers=32),
}
CPU_PREFILL_JOBS = {"forward": ForwardJob(16, (4, 8)), "capture": CaptureJob(32, (4, 8))}
GPU_PREFILL_JOBS = {"forward": ForwardJob(128, (16, 32)), "capture": CaptureJob(256, (16, 64))}
