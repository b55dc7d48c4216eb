"""Time a job, and compute its lower bound from this machine's measured peak rates."""

import threading
import time

import psutil
import torch


def time_call(function):
    """Return the seconds that `function` takes, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def measure_time_and_memory(function):
    """Return its seconds, and its peak increase in resident bytes, sampled every 5 ms."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample_memory():
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    seconds = time_call(function)[0]
    done.set()
    return seconds, max(sizes) - sizes[0]


def measure_peaks(device, dtype):
    """Return the FLOP/s and the bytes read per second, each the best of 10 runs."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product, vector = torch.empty_like(matrix), torch.ones(1 << 28, device=device)
    matmul_seconds, sum_seconds = (
        min(time_call(function)[0] for _ in range(10))
        for function in (lambda: torch.mm(matrix, matrix, out=product), vector.sum)
    )
    return 2 * size**3 / matmul_seconds, vector.nbytes / sum_seconds


def compute_floor_seconds(model, outputs, beam_count, flops, bandwidth):
    """Return the time of the matrix products at `flops`, plus that of KV reads at `bandwidth`.

    The bound is loose: each image and its prefix count once, whatever the conditions edit, and the
    weights are read only once for each step of the longest text.
    """
    cfg, vision = model.cfg, model.hf_model.config.vision_config
    patch_count, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    patch_flops = 8 * width**2 + 4 * width * vision.intermediate_size + 4 * patch_count * width
    block_parameters = sum(weight.numel() for weight in model.backbone.decoder.layers.parameters())
    head_parameters = cfg.d_vocab * cfg.d_model
    kv_bytes = 2 * cfg.n_layers * cfg.n_key_value_heads * cfg.d_head * cfg.dtype.itemsize

    max_steps, prefix_lengths, suffix_lengths = {}, {}, {}
    for output in outputs:
        max_steps[output.image] = max(max_steps.get(output.image, 0), len(output.token_ids) - 1)
        prefix_lengths[output.image] = output.roles.index("prompt")
        suffix_lengths[output.image, output.prompt] = output.roles.count("prompt")
    step_counts = [len(output.token_ids) - 1 for output in outputs] * beam_count
    encode_seconds = len(max_steps) * vision.num_hidden_layers * patch_count * patch_flops / flops
    prefill_tokens = sum(prefix_lengths.values()) + sum(suffix_lengths.values())
    prefill_seconds = 2 * block_parameters * prefill_tokens / flops
    decode_seconds = (block_parameters + head_parameters) * max(
        2 * sum(step_counts) / flops, max(step_counts) * cfg.dtype.itemsize / bandwidth
    )
    kv_reads = sum(max_steps[image] * prefix_lengths[image] for image in max_steps)
    kv_reads += sum(count**2 / 2 for count in step_counts) / beam_count
    return encode_seconds + prefill_seconds + decode_seconds + kv_reads * kv_bytes / bandwidth
