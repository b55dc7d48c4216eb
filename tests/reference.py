"""Reference outputs from transformers, one sequence at a time, steered by a torch hook."""

import inspect

import torch
from PIL import Image
from transformers import FuyuForCausalLM


def build_hf_inputs(model, image_input, question):
    """Build the inputs as the family's documentation specifies, without interp's adapters."""
    if not isinstance(image_input, tuple):
        image_input = () if image_input is None else (image_input,)
    images = [
        x if isinstance(x, Image.Image) else Image.open(x.path).convert("RGB") for x in image_input
    ]
    builders = {
        "InstructBLIP": _build_instructblip_inputs,
        "Fuyu": _build_fuyu_inputs,
        "MiniGPT-v2": _build_minigpt_inputs,
        "PaliGemma": _build_paligemma_inputs,
    }
    return builders.get(model.cfg.family, _build_chat_inputs)(model.processor, images, question)


def _build_chat_inputs(processor, images, question):
    content = [
        *({"type": "image", "image": image} for image in images),
        {"type": "text", "text": question},
    ]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(torch.float32)


def _build_instructblip_inputs(processor, images, question):
    return processor(images=images or None, text=question, return_tensors="pt")


def _build_paligemma_inputs(processor, images, question):
    if images:
        inputs = processor([images], "<image>" * len(images) + question, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "labels"}
    text = f"{processor.tokenizer.bos_token}{question}\n"  # The processor requires an image.
    return processor.tokenizer(text, return_token_type_ids=True, return_tensors="pt")


def _build_fuyu_inputs(processor, images, question):
    """Run the processor's steps separately, since its `__call__` requires torchvision."""
    image_processor, text, inputs = processor.image_processor, f"<s>{question}\n<0x04>", {}
    if images:
        padded = image_processor(images, return_tensors="pt")
        rows, columns = (
            -(-int(padded[f"image_unpadded_{x}"]) // 30) for x in ("heights", "widths")
        )
        cropped = padded["images"][0][:, :, : rows * 30, : columns * 30]
        patches = image_processor.patchify_image(
            cropped.numpy() if "Pil" in type(image_processor).__name__ else cropped
        )
        has_pixel_values = "pixel_values" in inspect.signature(FuyuForCausalLM.forward).parameters
        name = "pixel_values" if has_pixel_values else "image_patches"
        inputs[name] = torch.as_tensor(patches).reshape(1, rows * columns, -1)
        text = ("|SPEAKER|" * columns + "|NEWLINE|") * rows + text
    return {"input_ids": torch.tensor([processor.tokenizer.encode(text)]), **inputs}


def _build_minigpt_inputs(processor, images, question):
    encode = processor.tokenizer.encode
    if not images:
        return {"input_ids": torch.tensor([encode(f"<s>[INST] <Img></Img> {question} [/INST]")])}
    suffix_ids = encode(f"</Img> {question} [/INST]", add_special_tokens=False)
    ids = encode("<s>[INST] <Img>") + [32000] * 256 * len(images) + suffix_ids
    return {
        "input_ids": torch.tensor([ids]),
        **processor.image_processor(images, return_tensors="pt"),
    }


def select_hf_model(model, inputs):
    """Return the module to call and its inputs. InstructBLIP's outer model requires an image."""
    if model.cfg.family == "InstructBLIP" and "pixel_values" not in inputs:
        return model.hf_model.language_model, {"input_ids": inputs["input_ids"]}
    return model.hf_model, inputs


def run_hf_forward(model, image_input, question):
    """Return the logits, and each block's input."""
    hf_model, inputs = select_hf_model(model, build_hf_inputs(model, image_input, question))
    block_inputs, blocks = [], model.hf_model.get_decoder().layers
    handles = [
        b.register_forward_pre_hook(lambda _, args: block_inputs.append(args[0])) for b in blocks
    ]
    logits = hf_model(**inputs).logits
    for handle in handles:
        handle.remove()
    return logits, block_inputs


def run_hf_generate(model, image, question, max_new_tokens, ssl=None, **options):
    """Return the new token ids, steered as the SSL paper describes."""
    hf_model, inputs = model.hf_model, build_hf_inputs(model, image, question)
    is_image = inputs["input_ids"][0] == hf_model.config.image_token_id
    if model.cfg.family in ("InstructBLIP", "Fuyu", "MiniGPT-v2"):
        # Their `generate` is missing, or mishandles beams or a prompt with no image.
        embeds = run_hf_forward(model, image, question)[1][0].detach()
        hf_model, inputs = (
            getattr(hf_model, "language_model", hf_model),
            {"input_ids": inputs["input_ids"], "inputs_embeds": embeds},
        )

    def scale_direction(x, direction):
        scale = x.norm(dim=-1, keepdim=True) / (direction.norm() + 1e-6) if ssl.norm_scaled else 1
        return ssl.gamma * scale * direction

    def apply_ssl(module, args):
        x = args[0]
        if ssl is None:
            return x
        if x.shape[1] == 1:
            return x - scale_direction(x, ssl.hallucinated)
        return torch.where(is_image[:, None], x + scale_direction(x, ssl.faithful), x)

    options = {
        "do_sample": False,
        "eos_token_id": sorted(model.vocabulary.eos_token_ids),
        "pad_token_id": 2,
        **options,
    }
    # The next module's input includes any DeepStack addition, as `resid_post` does.
    modules = [*hf_model.get_decoder().layers[1:], model.backbone.final_norm]
    with modules[ssl.layer if ssl else 0].register_forward_pre_hook(apply_ssl):
        ids = hf_model.generate(**inputs, max_new_tokens=max_new_tokens, **options)
    return ids[0, len(is_image) :].tolist()


def get_token_ids(generations):
    return [generation.token_ids for generation in generations]
