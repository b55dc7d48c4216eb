"""The published mitigations on plain transformers: one sequence, no KV cache, torch hooks."""

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from reference import build_hf_inputs, run_hf_forward
from sklearn.decomposition import PCA
from transformers import AttentionInterface


class ReferenceModel:
    """A copy of a Llama decoder, with one example's embeddings."""

    def __init__(self, model, image, prompt):
        self.decoder = deepcopy(model.hf_model.get_decoder())
        self.tokenizer = model.tokenizer
        self.lm_head = model.hf_model.get_output_embeddings()
        self.embeddings = run_hf_forward(model, image, prompt)[1][0][0].detach()
        token_ids = build_hf_inputs(model, image, prompt)["input_ids"][0]
        self.is_image = token_ids == model.hf_model.config.image_token_id
        self.text_embeddings = self.embeddings[~self.is_image]

    @torch.no_grad()
    def run(self, embeddings, token_ids=(), hooks=(), edit_scores=None):
        """Return the last logits, and the first block's input followed by each block's output."""

        def attend(module, query, key, value, attention_mask, scaling, **kwargs):
            key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
            scores = query @ key.mT * scaling
            if edit_scores:
                edit_scores(module.layer_idx, scores[0])
            is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            pattern = scores.masked_fill(is_future, -math.inf).softmax(-1)
            return (pattern @ value).transpose(1, 2), None

        AttentionInterface.register("reference_mitigations", attend)
        self.decoder.config._attn_implementation = "reference_mitigations"
        tokens = self.decoder.embed_tokens(torch.tensor(token_ids, dtype=torch.long))
        states = [torch.cat([embeddings, tokens])]
        handles = [register(hook) for register, hook in hooks]
        handles += [
            block.register_forward_hook(lambda _, args, output: states.append(output[0]))
            for block in self.decoder.layers
        ]
        normed = self.decoder(inputs_embeds=states[0][None], use_cache=False)[0]
        for handle in handles:
            handle.remove()
        return self.lm_head(normed[0, -1]), states

    def build_score_edit(self, layers, get_increase, first_query_offset=-1):
        keys, first_query = self.is_image.nonzero()[:, 0], len(self.is_image) + first_query_offset

        def edit_scores(layer, scores):
            if layer in layers:
                scores[:, first_query:, keys] += get_increase(scores[:, first_query:, keys])

        return edit_scores

    def build_rotation_hooks(self, directions, strength, adaptive):
        return build_rotation_hooks(self.decoder.layers, directions, strength, adaptive)


def build_rotation_hooks(blocks, directions, strength, adaptive=False):
    def build_hook(direction):
        def rotate(module, args, output):
            cosine = F.cosine_similarity(output, direction.expand_as(output), dim=-1)[..., None]
            step = strength * (1 + adaptive * (-cosine).clamp(min=0))
            shifted = F.normalize(output, dim=-1) + step * F.normalize(direction, dim=-1)
            return output.norm(dim=-1, keepdim=True) * F.normalize(shifted, dim=-1)

        return rotate

    pairs = zip(blocks, directions, strict=True)
    return [(block.mlp.register_forward_hook, build_hook(direction)) for block, direction in pairs]


def mask_below(scores, logits, ratio):
    return scores.masked_fill(logits < logits.max() + math.log(ratio), -math.inf)


def score_pai(reference, token_ids, layers, alpha=0.5, gamma=1.1, first_query_offset=-1):
    edit = reference.build_score_edit(layers, lambda x: alpha * x.abs(), first_query_offset)
    p = reference.run(reference.embeddings, token_ids, edit_scores=edit)[0].log_softmax(-1)
    q = reference.run(reference.text_embeddings, token_ids)[0].log_softmax(-1)
    return mask_below(gamma * p - (gamma - 1) * q, p, 0.1)


def score_devils(reference, token_ids, layers, alpha=0.5):
    edit = reference.build_score_edit(layers, lambda x: alpha * x.abs().mean(0))
    return reference.run(reference.embeddings, token_ids, edit_scores=edit)[0]


def score_deco(reference, token_ids, layers, alpha=0.6, top_p=0.9):
    logits, states = reference.run(reference.embeddings, token_ids)
    probs, candidates = logits.softmax(-1), []
    for token_id in probs.topk(20).indices.tolist():
        if probs[candidates].sum() < top_p:
            candidates.append(token_id)
    early = [reference.lm_head(reference.decoder.norm(states[x + 1][-1])) for x in layers]
    anchor = max(early, key=lambda x: x.softmax(-1)[candidates].max())
    scores = torch.full_like(logits, -math.inf)
    scores[candidates] = (logits + alpha * anchor.softmax(-1)[candidates].max() * anchor)[
        candidates
    ]
    return scores


def score_first_logit_boosting(reference, token_ids):
    first, logits = (reference.run(reference.embeddings, x)[0] for x in ((), token_ids))
    return mask_below(logits + 0.3 * (1 - math.exp(-0.05 * len(token_ids))) * first, logits, 0.1)


def score_vista(reference, token_ids, logit_layers, normalize=False):
    with_image, without_image = (
        torch.stack(reference.run(embeddings)[1])[1:, -1]
        for embeddings in (reference.embeddings, reference.text_embeddings)
    )
    hooks = reference.build_rotation_hooks(with_image - without_image, 0.17, adaptive=True)
    logits, states = reference.run(reference.embeddings, token_ids, hooks)
    norm = reference.decoder.norm if normalize else torch.nn.Identity()
    early = torch.stack([reference.lm_head(norm(states[x + 1][-1])) for x in logit_layers])
    return 0.7 * logits + 0.3 * early.mean(0)


def score_vhr(reference, token_ids, layers, alpha=2.0, filter_outliers=True):
    head_count, text_outputs = reference.decoder.config.num_attention_heads, {}

    def record(module, args):
        text_outputs[module] = args[0][0, -1].view(head_count, -1)

    def scale(module, args):
        heads, text = args[0][0].unflatten(-1, (head_count, -1)).clone(), text_outputs[module]
        divergence = (heads[len(reference.is_image) - 1] - text).norm(dim=-1) ** 2
        norms = text.norm(dim=-1) ** 2
        if filter_outliers and divergence.std() > 1:
            is_large = divergence > divergence.mean() + divergence.std()
            divergence[is_large & (norms > norms.mean() + norms.std())] = 0
        heads[:, divergence > divergence.sort().values[(head_count - 1) // 2]] *= alpha
        return heads.flatten(1)[None]

    blocks = reference.decoder.layers
    registers = [blocks[layer].self_attn.o_proj.register_forward_pre_hook for layer in layers]
    reference.run(reference.text_embeddings, hooks=[(x, record) for x in registers])
    return reference.run(reference.embeddings, token_ids, [(x, scale) for x in registers])[0]


def compute_vti_text_directions(model, images, faithful, hallucinated, prompt):
    differences = []
    for image, *answers in zip(images, faithful, hallucinated, strict=True):
        reference, last_states = ReferenceModel(model, image, prompt), []
        for answer in answers:
            _, states = reference.run(reference.embeddings, model.tokenizer.encode(answer))
            states[-1] = reference.decoder.norm(states[-1]).detach()
            last_states.append(torch.stack(states)[:, -1])
        differences.append(last_states[0] - last_states[1])
    samples = torch.stack(differences).flatten(1)
    component = torch.tensor(PCA(1).fit(samples.numpy()).components_[0])
    projections = (samples - samples.mean(0)) @ component
    component *= projections[projections.abs().argmax()].sign()
    return (samples.mean(0) + component).view(differences[0].shape)[1:]


def compute_confidence(reference, word):
    if not hasattr(reference, "lens"):
        _, states = reference.run(reference.embeddings)
        states[-1] = reference.decoder.norm(states[-1])
        reference.lens = reference.lm_head(torch.stack(states)[:, reference.is_image]).topk(50)
    is_word = torch.isin(
        reference.lens.indices, torch.tensor(reference.tokenizer.encode(f" {word}"))
    )
    return (reference.lens.values.softmax(-1) * is_word).max()


def score_project_away(reference, token_ids, words):
    tokenizer, no_embeddings = reference.tokenizer, reference.embeddings[:0]
    vectors = [
        reference.run(no_embeddings, [tokenizer.bos_token_id, *tokenizer.encode(f" {x}")])[1][1][-1]
        for x in words
    ]

    def erase(module, args, output):
        for position in reference.is_image.nonzero()[:, 0]:
            for vector in vectors:
                coefficient = output[0, position] @ vector / (vector @ vector)
                output[0, position] -= 1.5 * max(0, coefficient) * vector

    hooks = [(reference.decoder.layers[2].register_forward_hook, erase)]
    return reference.run(reference.embeddings, token_ids, hooks)[0]
