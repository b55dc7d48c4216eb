"""Reference implementations of the decoding methods: one sequence, without a KV cache."""

import math
from collections import Counter, defaultdict
from copy import deepcopy
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from reference import build_hf_inputs

from interp.decoding.code import DESCRIPTION_PROMPT
from interp.utils.storage import hash_values


def decode_greedy(model, compute_scores, max_new_tokens):
    tokens = []
    while len(tokens) < max_new_tokens and not model.vocabulary.eos_token_ids & set(tokens[-1:]):
        tokens.append(int(compute_scores(tokens).argmax()))
    return tokens


def decode_dola(model, image_sample, question, edits, max_new_tokens, layers, penalty):
    def compute_scores(tokens):
        logits, cache = model.run_with_cache(
            image_sample,
            question,
            continuation=tokens,
            interventions=edits,
            names_filter=lambda n: "resid_pre" in n,
        )
        p = logits[0, -1].double().softmax(-1)
        early_exit_probs = [
            (cache["resid_pre", j][0, -1] @ model.W_U).double().softmax(-1) for j in layers
        ]
        q = max(
            early_exit_probs,
            key=lambda q: sum(F.kl_div(x.log(), (p + q) / 2, reduction="sum") for x in (p, q)),
        )
        scores = torch.where(p >= 0.1 * p.max(), p.log() - q.log(), -torch.inf)
        for token in set(tokens):
            scores[token] = (
                scores[token] / penalty if scores[token] > 0 else scores[token] * penalty
            )
        return scores

    return decode_greedy(model, compute_scores, max_new_tokens)


def append_tokens(inputs, tokens):
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens], dtype=torch.long)], 1)
    padded = {
        name: F.pad(inputs[name], (0, len(tokens)))
        for name in ["mm_token_type_ids"]
        if name in inputs
    }
    return {**inputs, **padded, "input_ids": ids, "attention_mask": torch.ones_like(ids)}


def keep_last_logits(model):
    """Return a context in which transformers computes logits at the last position only."""
    lm_head = model.hf_model.get_output_embeddings()
    return lm_head.register_forward_pre_hook(lambda _, args: args[0][:, -1:])


def decode_vcd(model, image_sample, question, max_new_tokens):
    inputs, image = (
        build_hf_inputs(model, image_sample, question),
        Image.open(image_sample.path).convert("RGB"),
    )
    seed = int(hash_values(hash_values(image.size, image.tobytes()), 0)[:15], 16)
    name = "image_patches" if "image_patches" in inputs else "pixel_values"
    noise = torch.randn(inputs[name].shape, generator=torch.Generator().manual_seed(seed))
    noise_schedule = [1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * i / 999)) for i in range(501)]
    signal_variance = math.prod(1 - rate for rate in noise_schedule)
    noised = {
        **inputs,
        name: signal_variance**0.5 * inputs[name] + (1 - signal_variance) ** 0.5 * noise,
    }

    def compute_scores(tokens):
        with keep_last_logits(model):
            logits, negative_logits = (
                model.hf_model(**append_tokens(x, tokens)).logits[0, -1] for x in (inputs, noised)
            )
        return torch.where(
            logits >= logits.max() + math.log(0.1), 2 * logits - negative_logits, -torch.inf
        )

    return decode_greedy(model, compute_scores, max_new_tokens)


def decode_code(model, image_sample, question, max_new_tokens, description_tokens):
    """Requires a family whose image tokens are contiguous, without separators."""
    generated_ids = decode_greedy(
        model,
        lambda tokens: model(image_sample, DESCRIPTION_PROMPT, continuation=tokens)[0, -1],
        description_tokens,
    )
    description_ids = model.tokenizer.encode(
        model.vocabulary.text(generated_ids), add_special_tokens=False
    )
    bos_ids = [model.tokenizer.bos_token_id] if model.tokenizer.bos_token else []
    ids = build_hf_inputs(model, image_sample, question)["input_ids"][0].tolist()
    image_positions = [
        index for index, id_ in enumerate(ids) if id_ == model.hf_model.config.image_token_id
    ]
    negative_ids = (
        ids[: image_positions[0]] + bos_ids + description_ids + ids[image_positions[-1] + 1 :]
    )

    def compute_scores(tokens):
        logits = model(image_sample, question, continuation=tokens)[0, -1]
        negative_logits = (
            model.hf_model.get_decoder()(torch.tensor([negative_ids + tokens]))[0][0, -1]
            @ model.W_U
        )
        p, q = logits.softmax(-1), negative_logits.softmax(-1)
        divergence = 0.5 * ((p + q) * torch.log2((p - q).abs() ** 0.7 + 1)).sum()
        return torch.where(
            p >= divergence * p.max(),
            (2 - divergence) * logits - (1 - divergence) * negative_logits,
            -torch.inf,
        )

    return decode_greedy(model, compute_scores, max_new_tokens)


def decode_opera(model, image_sample, question, edits, max_new_tokens, method):
    """Return the tokens and the number of rollbacks."""
    prompt, width, candidate_count = (
        model.prepare(image_sample, question),
        method.width,
        method.candidates,
    )
    model.backbone.encode(prompt.images)
    is_image = torch.tensor([role == "image" for role in prompt.roles])
    name = f"blocks.{model.cfg.n_layers - 1}.attn.hook_pattern"

    @cache
    def run_forward(*tokens):
        logits, cache = model.run_with_cache(
            prompt.append_tokens(tokens), interventions=edits, names_filter=name
        )
        peak = cache[name][0].double().amax(0)
        return logits[0, -1].double(), (peak / peak.sum(-1, keepdim=True))[len(prompt) :]

    def compute_penalty(tokens):
        rows, token_count = run_forward(*tokens)[1], len(tokens)
        columns = [
            1e-7 * (method.scale * rows[j:, len(prompt) + j]).prod() for j in range(token_count)
        ]
        reward = rows[-1, : len(prompt)][is_image].sum()
        return max(columns) if token_count > 10 else -reward, columns.index(max(columns))

    def compute_mode(values):
        return int(torch.tensor(values).mode().values)

    state = {
        "beams": [[]] * width,
        "totals": [0.0] + [-1e9] * (width - 1),
        "finished": [],
        "peaks": [],
    }
    checkpoints, selected, rejected, retries = {}, {}, defaultdict(list), Counter()
    while True:
        step = len(state["beams"][0])
        raw_logits = torch.stack([run_forward(*beam)[0] for beam in state["beams"]])
        logits, peaks = torch.full_like(raw_logits, -999), []
        for beam_index, beam in enumerate(state["beams"]):
            tokens = raw_logits[beam_index].topk(candidate_count).indices.tolist()
            penalties, locations = zip(
                *(compute_penalty([*beam, token]) for token in tokens), strict=True
            )
            logits[beam_index, tokens] = raw_logits[
                beam_index, tokens
            ] - method.penalty_weight * torch.stack(penalties)
            logits[beam_index] = logits[beam_index].where(logits[beam_index] != -999, -torch.inf)
            peaks.append(compute_mode(locations))
        state["peaks"].append(peaks)
        checkpoints[step], peak_position = deepcopy(state), compute_mode(peaks)
        targets = [
            target
            for target in (peak_position + 1, peak_position)
            if retries[target] < candidate_count
        ]
        is_concentrated = all(
            slot.count(peak_position) > method.threshold
            for slot in zip(*state["peaks"], strict=True)
        )
        if peak_position >= 10 and is_concentrated and targets and targets[0] < step:
            step = targets[0]
            retries[step] += 1
            rejected[step], rejected[step + 1] = rejected[step] + selected[step], []
            state = deepcopy(checkpoints[step])
            logits = torch.stack([run_forward(*beam)[0] for beam in state["beams"]])
            for beam, token in rejected[step]:
                logits[beam, token] = logits[beam].min()
        totals = logits.log_softmax(-1) + torch.tensor(state["totals"])[:, None]
        values, indices = totals.flatten().topk(width * candidate_count)
        ranked = [
            (score, *divmod(index, totals.shape[1]))
            for score, index in zip(values.tolist(), indices.tolist(), strict=True)
        ]
        eos_token_ids, is_last_step = model.vocabulary.eos_token_ids, step + 1 == max_new_tokens
        state["finished"] += [
            (score / (step + 1), [*state["beams"][beam], token])
            for score, beam, token in ranked[:width]
            if is_last_step or token in eos_token_ids
        ]
        state["finished"] = sorted(state["finished"], reverse=True)[:width]
        running_beams = [candidate for candidate in ranked if candidate[2] not in eos_token_ids][
            :width
        ]
        selected[step] = [(beam, token) for _, beam, token in running_beams]
        state["beams"] = [[*state["beams"][beam], token] for beam, token in selected[step]]
        state["totals"] = [total for total, _, _ in running_beams]
        if is_last_step or (
            len(state["finished"]) == width
            and state["totals"][0] / (step + 1) <= state["finished"][-1][0]
        ):
            return state["finished"][0][1], retries.total()
