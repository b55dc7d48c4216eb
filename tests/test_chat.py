"""Chat messages: their tokens, roles and images."""

from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from reference import get_token_ids

import interp

IMAGE = {"type": "image"}


def build_message(role, *items):
    content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in items]
    return {"role": role, "content": content}


def embed_image(image, key="image"):
    return {"type": "image", key: image}


def build_chat(first_image, second_image):
    return [
        {"role": "system", "content": "Answer briefly."},
        build_message("user", first_image, "What is this?"),
        {"role": "assistant", "content": "A cat."},
        build_message("user", "And ", second_image, " here?"),
    ]


def open_images(images):
    return [Image.open(image.path).convert("RGB") for image in images]


def apply_hf_template(model, messages):
    return model.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def decode_runs(model, token_ids, labels):
    """Return the label and the text of each run of equal labels."""
    runs = groupby(zip(labels, token_ids, strict=True), lambda pair: pair[0])
    return [(label, model.tokenizer.decode([id_ for _, id_ in run])) for label, run in runs]


def assert_generates_like_transformers(model, images, token_count):
    messages = build_chat(*map(embed_image, open_images(images)))
    inputs = apply_hf_template(model, messages)
    expected = model.hf_model.generate(**inputs, max_new_tokens=token_count, do_sample=False)
    [output] = model.generate(None, messages, max_new_tokens=token_count)
    assert [*output.prompt_ids, *output.token_ids] == expected[0].tolist()


@pytest.fixture
def build_model_with_template(smolvlm, monkeypatch):
    def build_model(template):
        monkeypatch.setattr(smolvlm.processor, "chat_template", template)
        return interp.HookedVLM(smolvlm.hf_model, smolvlm.processor)

    return build_model


def test_a_chat_generates_like_transformers(smolvlm, images):
    assert_generates_like_transformers(smolvlm, images[:2], 5)


@pytest.mark.slow
def test_a_chat_generates_like_transformers_with_real_weights(pretrained_model, images):
    assert_generates_like_transformers(pretrained_model, images[3:5], 8)


def test_embedded_images_and_placeholders_fill_in_order(smolvlm, images):
    first, second = images[:2]
    expected = smolvlm((first, second), build_chat(IMAGE, IMAGE))
    for image, messages in (
        (None, build_chat(embed_image(first), embed_image(str(second.path), "url"))),
        (second, build_chat(embed_image(first.path, "path"), IMAGE)),
        (first, build_chat(IMAGE, embed_image(second))),
    ):
        assert torch.equal(smolvlm(image, messages), expected)


def test_a_batch_of_chats_needs_no_images_argument(smolvlm, images):
    chats = [[build_message("user", embed_image(x), "Hi")] for x in images[:2]]
    outputs = smolvlm.generate(None, chats, max_new_tokens=3)
    assert [output.image for output in outputs] == list(images[:2])
    assert get_token_ids(outputs) == get_token_ids(
        smolvlm.generate(images[:2], "Hi", max_new_tokens=3)
    )
    assert torch.equal(smolvlm(None, chats), smolvlm(list(images[:2]), "Hi"))


def test_roles_follow_the_messages(smolvlm, images):
    messages = [
        build_message("system", "Be brief."),
        build_message("user", IMAGE),
        build_message("assistant", "A cat."),
        build_message("system", "Be kind."),
        build_message("user", IMAGE, "And this?"),
    ]
    sequence = smolvlm.prepare(tuple(images[:2]), messages)
    runs = decode_runs(smolvlm, sequence.token_ids, sequence.roles)
    marker, end = "<fake_token_around_image>", "<end_of_utterance>\n"
    assert [run for run in runs if run[0] != "image"] == [
        ("system", f"<|im_start|>System: Be brief.{end}User:{marker}<global-img>"),
        ("system", marker),
        ("prompt", f"{end}Assistant: A cat.{end}System:"),
        ("system", " Be kind."),
        ("prompt", f"{end}User:"),
        ("system", f"{marker}<global-img>"),
        ("system", marker),
        ("prompt", f"And this?{end}Assistant:"),
    ]


words = st.lists(
    st.sampled_from(["User", "Assistant", "cat", "猫", "🙂", "é"]), min_size=1, max_size=3
)


@settings(max_examples=25)
@given(texts=st.lists(words.map(" ".join), min_size=1, max_size=5))
def test_each_message_is_located_even_if_it_repeats_the_template(smolvlm, texts):
    roles = [("user", "assistant")[index % 2] for index in reversed(range(len(texts)))]
    messages = list(map(build_message, roles, texts))
    sequence = smolvlm.prepare(None, messages)
    runs = decode_runs(smolvlm, sequence.token_ids, sequence.message_indices)
    assert [(index, text.strip()) for index, text in runs[1::2]] == list(enumerate(texts))
    assert list(sequence.token_ids) == apply_hf_template(smolvlm, messages)["input_ids"][0].tolist()


def test_messages_are_located_when_the_template_strips_them(build_model_with_template):
    model = build_model_with_template(
        "{% for x in messages %}[{{ x.role }}]\n{{ x.content[0].text | trim }}\n{% endfor %}>"
    )
    sequence = model.prepare(
        None, [build_message("system", " one "), build_message("user", "two\n\n")]
    )
    runs = decode_runs(model, sequence.token_ids, sequence.message_indices)
    assert runs[1::2] == [(0, "one"), (1, "two")]


def test_an_edit_selects_messages(smolvlm, images):
    sequence = smolvlm.prepare(tuple(images[:2]), build_chat(IMAGE, IMAGE), "A")
    selector = interp.TokenSelector(roles=["prompt", "generated"], messages=[2, -1])
    edit = interp.Scale(0.0, hook="resid_post", layer=0, tokens=selector)
    states = smolvlm.run_with_cache(sequence, interventions=edit)[1]["resid_post", 0][0]
    edited_ids = torch.tensor(sequence.token_ids)[~states.any(-1)]
    assert smolvlm.tokenizer.decode(edited_ids) == " A cat. And  here?"


def test_selecting_a_missing_message_is_an_error(smolvlm):
    edit = interp.Scale(0.0, hook="z", layer=0, tokens=interp.TokenSelector(messages=3))
    with pytest.raises(ValueError, match="selects 0 positions"):
        smolvlm.generate(None, "Hi", edit)


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ([build_message("User", "Hi")], ValueError, "role must be"),
        (
            [build_message("user", "a"), build_message("assistant", "b")],
            ValueError,
            "continuation=",
        ),
        ([build_message("user")], TypeError, "non-empty list"),
        ([build_message("user", {"type": "video"})], TypeError, "content item"),
        ([build_message("user", IMAGE, IMAGE)], ValueError, "2 .* placeholders, but 1 images"),
        ([build_message("user", embed_image("a.png"))], ValueError, "0 .* placeholders, but 1"),
        ([build_message("user", IMAGE, embed_image("no.png"))], FileNotFoundError, "no.png"),
        ([build_message("user", IMAGE, embed_image("data:,", "url"))], ValueError, "is a URL"),
    ],
)
def test_invalid_messages_are_named_before_any_work(
    smolvlm, images, forbid_preprocessing, messages, error, message
):
    with pytest.raises(error, match=f"Example 1.*{message}"):
        smolvlm.generate(images[:2], ["Hi", messages])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content[-1].text }}", "omits the text 'Be brief.' of message 0"),
        ("{% for x in messages %}{{ x.content[-1].text }}{% endfor %}", "keeps 0 of .* 1 images"),
        ("{{ raise_exception('No system role') }}", "rejects the messages: No system role"),
    ],
)
def test_a_template_that_cannot_express_the_messages_is_an_error(
    build_model_with_template, images, template, message
):
    messages = [build_message("system", "Be brief."), build_message("user", "Hi")]
    with pytest.raises(ValueError, match=message):
        build_model_with_template(template).prepare(images[0], messages)


def test_messages_as_the_first_argument_are_an_error(smolvlm):
    with pytest.raises(TypeError, match="Pass them as the prompt"):
        smolvlm.generate([build_message("user", "Hi")])


def test_per_example_receives_the_example(smolvlm, images):
    example, received = interp.Example(images[0], "Hi", {"answer": 2}), []
    [output] = smolvlm.generate(
        example, interventions=interp.PerExample(received.append), max_new_tokens=1
    )
    assert (received, output.prompt) == ([example], "Hi")
