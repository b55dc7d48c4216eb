"""Check a model's boxes against the features that a small mark changes."""

import torch
from PIL import Image

SIZES_AND_MARKS = [((900, 300), (320, 30)), ((400, 700), (380, 530))]


@torch.no_grad()
def assert_changed_boxes_contain_mark(model, size, mark):
    (x, y), blank = mark, Image.new("RGB", size, "gray")
    marked = blank.copy()
    marked.paste("red", (x - 3, y - 3, x + 3, y + 3))
    # Without its attention, the tower keeps the change in the patches that it touches.
    names = [
        name for name in model.hook_names() if name.startswith("vision") and "attn_out" in name
    ]
    with model.hooks([(name, lambda output, hook: output * 0) for name in names]):
        before, after = (
            model.run_with_cache(image, names_filter="hook_embed", logits_to_keep=1)[1][
                "hook_embed"
            ]
            for image in (blank, marked)
        )
    changes, boxes = (after - before)[0].norm(dim=-1), model.prepare(marked).boxes
    areas = torch.tensor([round((b[2] - b[0]) * (b[3] - b[1])) if b else 0 for b in boxes])
    assert areas.any()
    for area in areas.unique()[areas.unique() > 0]:  # Thumbnail and tiles separately.
        left, top, right, bottom = boxes[(changes * (areas == area)).argmax()]
        assert left - 3 <= x <= right + 3
        assert top - 3 <= y <= bottom + 3
        assert right - left <= size[0] / 3
