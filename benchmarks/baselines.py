"""The same jobs through transformers, with a hand-written steering hook."""

import copy
from contextlib import ExitStack, contextmanager, suppress

import torch
from models import force_eos_at_drawn_lengths
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import CompileConfig

ATTENTION_BACKENDS = ("sdpa", "sdpa-no-cudnn", "eager")
_NON_CUDNN_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _EarlyExit(Exception):
    """Raised by a hook to skip the remaining blocks."""


class Batched:
    """Plain transformers, on one batch of (image file, question) pairs.

    Call its methods within `activate()`, which steers the model and selects `attention`.
    """

    def __init__(self, model, ssl, draws_lengths=False, attention="sdpa"):
        self.hf_model, self.processor, self.ssl = model.hf_model, model.processor, ssl
        self.eos_token_ids = model.vocabulary.eos_token_ids
        self.draws_lengths, self.attention = draws_lengths, attention
        self.generation_options = {"do_sample": False}
        self._hallucinated, self._faithful = (
            (direction / (direction.norm() + 1e-6)).to(model.cfg.device)
            for direction in (ssl.hallucinated, ssl.faithful)
        )
        self._image_mask = None

    @contextmanager
    def activate(self):
        """The hook is registered once for all runs, so that a compiled model is not recompiled."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.callback(self.hf_model.set_attn_implementation, "sdpa")
            self.hf_model.set_attn_implementation(self.attention.removesuffix("-no-cudnn"))
            if self.attention == "sdpa-no-cudnn":
                stack.enter_context(sdpa_kernel(_NON_CUDNN_KERNELS))
            stack.enter_context(self._register_steering_hook())
            yield self

    def build_inputs(self, examples, beam_count=1):
        conversations = [
            [
                {
                    "role": "user",
                    "content": [
                        {"type": "image", "image": Image.open(image.path).convert("RGB")},
                        {"type": "text", "text": question},
                    ],
                }
            ]
            for image, question in examples
        ]
        inputs = self.processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "left"},
        ).to(device=self.hf_model.device, dtype=self.hf_model.dtype)
        image_mask = inputs["input_ids"] == self.hf_model.config.image_token_id
        self._image_mask = image_mask.repeat_interleave(beam_count, 0)[..., None]
        return inputs

    def generate(self, job, examples):
        """Return each example's generated token ids."""
        inputs = self.build_inputs(examples, job.beams)
        prompt_length = inputs["input_ids"].shape[1]

        def force_eos(token_ids, logits):
            step = token_ids.shape[1] - prompt_length
            return force_eos_at_drawn_lengths(logits, step, min(self.eos_token_ids))

        token_ids = self.hf_model.generate(
            **inputs,
            **self.generation_options,
            max_new_tokens=job.max_new_tokens,
            min_new_tokens=job.min_new_tokens,
            num_beams=job.beams,
            logits_processor=[force_eos] if self.draws_lengths and job.beams == 1 else [],
        )[:, prompt_length:]
        self.processor.batch_decode(token_ids, skip_special_tokens=True)
        return list(map(self._remove_padding, token_ids.tolist()))

    def compute_logits(self, examples):
        """Return the float32 logits of every position."""
        return self.hf_model(**self.build_inputs(examples), use_cache=False).logits.float()

    def capture(self, examples, layer):
        """Return the output of block `layer` on the CPU, without running the blocks above it."""
        activations = []

        def save_output(module, args, output):
            activations.append(output.cpu())
            raise _EarlyExit

        block = self.hf_model.get_decoder().layers[layer]
        with block.register_forward_hook(save_output), suppress(_EarlyExit):
            self.compute_logits(examples)
        return activations[0]

    def _steer(self, resid):
        magnitude = self.ssl.gamma * resid.float().norm(dim=-1, keepdim=True)
        is_decode_step = resid.shape[1] == 1
        direction = -self._hallucinated if is_decode_step else self._image_mask * self._faithful
        return (resid + magnitude * direction).to(resid.dtype)

    def _register_steering_hook(self):
        block = self.hf_model.get_decoder().layers[self.ssl.layer]
        return block.register_forward_hook(lambda module, args, output: self._steer(output))

    def _remove_padding(self, token_ids):
        lengths = (i + 1 for i, token_id in enumerate(token_ids) if token_id in self.eos_token_ids)
        return token_ids[: next(lengths, None)]


class Compiled(Batched):
    """Transformers with its static KV cache, and with decode steps under `torch.compile`."""

    def __init__(self, *args, compile_options=None, **kwargs):
        super().__init__(*args, **kwargs)
        config = CompileConfig(**compile_options or {})
        config._compile_all_devices = True  # By default, transformers does not compile on a CPU.
        self.generation_options |= {"cache_implementation": "static", "compile_config": config}

    @contextmanager
    def activate(self):
        """On exit, free the graphs and the cache, which transformers keeps on the model."""
        try:
            with super().activate():
                yield self
        finally:
            for name in ("_cache", "_previous_max_cache_length", "_compiled_call"):
                vars(self.hf_model).pop(name, None)
            torch.compiler.reset()


class AuthorsLoop(Batched):
    """As SSL's authors run it: one image at a time, with eager attention."""

    def __init__(self, model, ssl, draws_lengths=False, attention="eager"):
        super().__init__(model, ssl, draws_lengths, attention)

    def generate(self, job, examples):
        return [Batched.generate(self, job, [example])[0] for example in examples]


class Bridge(Batched):
    """TransformerLens's TransformerBridge, on a copy of the model, since it replaces modules."""

    def __init__(self, model, ssl, draws_lengths=False, attention="eager"):
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        super().__init__(model, ssl, draws_lengths, attention)
        hf_model = copy.deepcopy(model.hf_model)
        hf_model.set_attn_implementation(attention)
        self.bridge = build_bridge_from_module(
            hf_model, type(hf_model).__name__, hf_config=hf_model.config
        )
        self.hf_model = self.bridge.original_model

    @contextmanager
    def activate(self):
        hook = f"blocks.{self.ssl.layer}.hook_resid_post", lambda resid, hook: self._steer(resid)
        with torch.no_grad(), self.bridge.hooks(fwd_hooks=[hook]):
            yield self
