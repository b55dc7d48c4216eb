"""Each `build_*_cases(size, directory)` returns named calls, which must run in their order."""

import json
import random
from dataclasses import replace
from functools import cache, partial

import models
import torch
from images import copy_images
from sae_lens import TopKSAE, TopKSAEConfig

import interp
from interp.cli.main import main
from interp.data.captions import write_captions
from interp.demo import assets
from interp.experiments.result import Caption
from interp.metrics.objects import CLASSES

SHORT_RUN_OPTIONS = {"max_new_tokens": 8, "progress": False}
LAYER, D_MODEL, CLASS_NAMES = 24, 576, sorted(CLASSES)
load_model = cache(partial(models.load_smolvlm, None, models.SMALL_IMAGES))
ssl = interp.SSL(*torch.randn(2, D_MODEL), LAYER, gamma=0.2)


def build_random_sae(d_sae=2048):
    sae = TopKSAE(TopKSAEConfig(d_in=D_MODEL, d_sae=d_sae, k=32))
    sae.cfg.metadata.hook_name = f"blocks.{LAYER}.hook_resid_post"
    return sae


def build_random_caption(rng):
    return " ".join(f"There is a {name} by the wall." for name in rng.choices(CLASS_NAMES, k=16))


def run_command(*arguments):
    if main(list(map(str, arguments))):
        raise RuntimeError(f"interp {arguments[0]} failed")


def write_coco(size, directory):
    """Write a dataset with three objects per image. Only the first 100 images have files."""
    (directory / "annotations").mkdir()
    copy_images(assets.photos(), min(size, 100), directory)
    images, rng = (
        [{"id": index, "file_name": f"{index}.jpg"} for index in range(size)],
        random.Random(0),
    )
    annotations_by_kind = {
        "instances": [
            {"image_id": index, "category_id": category_id}
            for index in range(size)
            for category_id in rng.sample(range(80), 3)
        ],
        "captions": [{"image_id": index // 5, "caption": "A wall."} for index in range(5 * size)],
    }
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    for kind, annotations in annotations_by_kind.items():
        content = {"images": images, "annotations": annotations, "categories": categories}
        (directory / f"annotations/{kind}_val.json").write_text(json.dumps(content))
    return interp.load_coco(directory)


def build_caption_cases(size, directory):
    coco, rng = write_coco(size, directory), random.Random(0)
    texts = {x: [Caption(build_random_caption(rng), [0] * 128, True) for _ in coco] for x in "ab"}
    pairs = [
        (image.image_id, caption.text) for image, caption in zip(coco, texts["a"], strict=True)
    ]
    questions = interp.pope_questions(coco, n_images=None)
    answers = [{"question_id": x.question_id, "answer": "Yes."} for x in questions]
    caption_path = write_captions(
        ({"image_id": x, "caption": y} for x, y in pairs), directory / "c.jsonl"
    )
    question_path, result_path = directory / "questions.jsonl", directory / "saved"
    answer_path = write_captions(answers, directory / "answers.jsonl")
    result = interp.Result(coco, {"baseline": texts["a"], "other": texts["b"]})
    return {
        "load_coco": lambda: interp.load_coco(directory),
        "load_truth": lambda: dict(interp.load_truth(directory)),
        "Coco.sample, .split": lambda: (coco.sample(size // 2), coco.split(size // 2)),
        "read_captions": lambda: interp.read_captions(caption_path),
        "find_mentions, concatenated": lambda: interp.find_mentions(" ".join(x for _, x in pairs)),
        "chair": lambda: interp.chair(pairs, coco.truth).scores,
        "pope_questions": lambda: interp.pope_questions(coco, "adversarial", None),
        "write_questions": lambda: interp.write_questions(questions, coco, question_path),
        "read_questions": lambda: interp.read_questions(question_path),
        "read_answers": lambda: interp.read_answers(answer_path, questions),
        "load_llava_bench": lambda: interp.load_llava_bench(directory),
        "pope": lambda: interp.pope([x.present for x in questions], ["Yes."] * len(questions)),
        "Result.table, .best": lambda: result.best,
        "Result.equal_length, .breaks": lambda: (result.equal_length, result.breaks),
        "Result.plot": result.plot,
        "Result.plot_tradeoff": result.plot_tradeoff,
        "Result.save": lambda: result.save(result_path),
        "Result.export": lambda: result.export(directory / "export"),
        "load_result": lambda: interp.load_result(result_path),
        "report": lambda: interp.report(result),
        "interp chair": lambda: run_command(
            "chair", caption_path, "--truth", directory, "--breaks"
        ),
        "interp pope": lambda: run_command("pope", answer_path, "--questions", question_path),
        "interp report": lambda: run_command("report", result_path, "--html", directory / "page"),
    }


def build_mention_cases(size, directory):
    sae, indices, states = build_random_sae(), torch.arange(size), torch.randn(size, D_MODEL)
    mentions = interp.Mentions(states, indices % 2, indices // 8)
    scores = interp.score_latents(sae, mentions)
    return {
        "score_latents": lambda: interp.score_latents(sae, mentions),
        "validate_latents": lambda: interp.validate_latents(sae, mentions, scores).plot(),
        "fit_sae": lambda: interp.fit_sae(
            states, LAYER, hook_name="resid_post", d_sae=512, epochs=2
        ),
    }


def build_latent_cases(size, directory):
    model, sae, images = load_model(), build_random_sae(size), assets.photos()
    store = interp.store_activations(model, images, LAYER, store=False, **SHORT_RUN_OPTIONS)
    index, edit = interp.index_latents(model, sae, store), interp.Clamp(sae, 0, 1)
    sae.save_model(directory / "sae")
    return {
        "load_sae": lambda: interp.load_sae(directory / "sae"),
        "save_interventions": lambda: interp.save_interventions(edit, directory / "edit"),
        "load_interventions": lambda: interp.load_interventions(directory / "edit"),
        "index_latents, from a store": lambda: interp.index_latents(model, sae, store),
        "LatentIndex.search": lambda: index.search("the"),
        "LatentIndex.search_region": lambda: index.search_region(images[0], (0, 0, 99, 99)),
        "LatentIndex.save": lambda: index.save(directory / "index"),
        "load_index": lambda: interp.load_index(directory / "index", model, sae),
        "view_latents": lambda: interp.view_latents(index, range(10)),
        "generate, with Clamp": lambda: model.generate(
            images[0], interventions=edit, **SHORT_RUN_OPTIONS
        ),
        "SteeringPanel": lambda: interp.SteeringPanel(model, images[0], sae, **SHORT_RUN_OPTIONS),
    }


def build_token_cases(size, directory):
    model, sae, (image, other_image, *_) = load_model(), build_random_sae(), assets.photos()
    ids = model.tokenizer.encode(build_random_caption(random.Random(0)) * 4)[:size]
    generation = replace(model.generate(image, **SHORT_RUN_OPTIONS)[0], token_ids=ids)
    prompts = [model.prepare(x, continuation=ids) for x in (image, other_image)]
    lens, attribution = (
        interp.logit_lens(model, generation, layers=[8]),
        interp.attribute(model, generation, "attention"),
    )
    fast_methods = ["attention", "relative_attention", "occlusion"]
    return {
        "forward": lambda: model(generation),
        "run_with_hooks": lambda: model.run_with_hooks(
            generation, fwd_hooks=[("hook_embed", lambda x, hook: x)]
        ),
        "run_with_cache": lambda: model.run_with_cache(generation),
        "capture": lambda: model.capture(generation, LAYER),
        "logit_lens": lambda: interp.logit_lens(model, generation),
        "patch_activations": lambda: interp.patch_activations(
            model, *prompts, (0, 1), layers=[24, 28]
        ),
        "attribute, by attention, occlusion": lambda: interp.attribute(
            model, generation, fast_methods, sae=sae
        ),
        "attribute, by gradient": lambda: interp.attribute(model, generation),
        "view_tokens": lambda: interp.view_tokens(model, generation, sae, range(8)),
        "view_values": lambda: interp.view_values(model, generation, range(size)),
        "view_conditions": lambda: interp.view_conditions(
            model, {"a": generation, "b": generation}
        ),
        "view_heads": lambda: interp.view_heads(model, generation, 8),
        "view_lens": lambda: interp.view_lens(model, lens),
        "view_attribution": lambda: interp.view_attribution(attribution),
    }


def build_image_cases(size, directory):
    model, sae, coco = load_model(), build_random_sae(), write_coco(size, directory)
    store = interp.store_activations(model, coco, LAYER, store=False, **SHORT_RUN_OPTIONS)
    generations, conditions = list(store), {"ssl": ssl}
    calls = {
        "generate": partial(model.generate, coco),
        "generate_with_cache": partial(model.generate_with_cache, coco),
        "compare": partial(interp.compare, model, coco, conditions),
        "sweep_layers": partial(interp.sweep_layers, model, coco, ssl, [8, 16]),
        "sweep_strengths": partial(interp.sweep_strengths, model, coco, ssl, [0.1, 0.2]),
        "compare_over_seeds": partial(interp.compare_over_seeds, model, coco, conditions, size),
        "time_conditions": partial(interp.time_conditions, model, coco, conditions),
        "ask_pope": partial(interp.ask_pope, model, coco[: size // 2]),
        "reproduce": partial(interp.reproduce, "skip-attack", model, coco, limit=size),
        "store_activations": partial(interp.store_activations, model, coco, LAYER),
        "collect_mentions": partial(interp.collect_mentions, model, coco, LAYER),
        "index_latents": partial(interp.index_latents, model, sae, coco),
        "train_sae": partial(interp.train_sae, model, coco, LAYER, tokens_per_step=8, epochs=1),
    }
    return {
        "list_photos": lambda: interp.list_photos(directory),
        **{name: partial(call, **SHORT_RUN_OPTIONS) for name, call in calls.items()},
        "evaluate_sae": lambda: interp.evaluate_sae(model, sae, store),
        "judge_answers": lambda: interp.judge_answers(
            generations, generations, lambda *_: "Accuracy: 1 2 Detailedness: 3 4"
        ),
    }


def build_command_cases(size, directory):
    truth = {image.image_id: ["cat"] for image in write_coco(size, directory)}
    (directory / "truth").write_text(json.dumps(truth))
    build_random_sae().save_model(directory / "random")
    mining_arguments = [
        "--truth",
        directory / "truth",
        "--prompt",
        'Write "cat and dog" five times.',
    ]
    ssl_path = interp.save_interventions(ssl, directory / "ssl")
    model_arguments = ["--model", models.SMOLVLM, "--processor", json.dumps(models.SMALL_IMAGES)]
    commands = {
        "caption": [directory],
        "compare": [directory, ssl_path],
        "sweep": [directory, ssl_path, "--layers", 8, 16],
        "train-sae": [directory, "--layer", LAYER, "--epochs", 1, "--out", directory / "sae"],
        "mine": [directory, "--sae", directory / "random", *mining_arguments],
        "reproduce": ["skip-attack", "--data", directory, "--limit", size],
    }
    return {
        f"interp {name}": partial(
            run_command, name, *arguments, *model_arguments, "--max-new-tokens", 8
        )
        for name, arguments in commands.items()
    }


GROUPS = {
    "captions": (build_caption_cases, 1000),
    "mentions": (build_mention_cases, 2000),
    "latents": (build_latent_cases, 4096),
    "tokens": (build_token_cases, 24),
    "images": (build_image_cases, 2),
    "files": (build_command_cases, 2),
}
