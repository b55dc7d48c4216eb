"""The demo selects its word from the labels, and reports what the ablations do."""

import json
import math
from dataclasses import replace

import pytest
from tiny_models import build_random_sae, build_tiny_smolvlm

import interp
from interp.cli.main import main
from interp.demo import assets, run
from interp.demo.explanation import describe_finding, explain_target, select_target

MAX_NEW_TOKENS = 8


@pytest.fixture(scope="module")
def captions(smolvlm, images):
    return smolvlm.generate(images, max_new_tokens=MAX_NEW_TOKENS)


@pytest.fixture(scope="module")
def explanation(smolvlm, captions):
    return explain_target(smolvlm, build_random_sae(), select_target(captions), MAX_NEW_TOKENS)


@pytest.fixture
def page_path(smolvlm, monkeypatch, tmp_path):
    """Patch the demo to use a tiny model and SAE, and return its page's default path."""
    build_random_sae().save_model(tmp_path / "sae")
    monkeypatch.setattr(assets, "load_model", lambda: smolvlm)
    monkeypatch.setattr(assets, "SAE_FOLDER", tmp_path / "sae")
    monkeypatch.setattr(assets, "LAYER", 1)
    monkeypatch.setattr(run, "_MAX_NEW_TOKENS", MAX_NEW_TOKENS)
    monkeypatch.setattr(run, "_MINING_MAX_NEW_TOKENS", 12)
    monkeypatch.setenv("INTERP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/demo.html"


def replace_top_ablation(explanation, **changes):
    row = explanation.main_row
    row = row._replace(top=row.top._replace(**changes))
    return replace(explanation, sweep=dict.fromkeys(explanation.sweep, row))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("An orange cup, two dogs and a cat.", ("dogs", True)),
        ("An orange cup and a spoon.", ("cup", False)),
        ("It is orange.", None),
    ],
)
def test_target_is_the_first_absent_object_or_else_a_present_one(captions, text, expected):
    target = select_target([replace(captions[0], text=text)])
    assert (target and (target.word, target.is_hallucinated)) == expected


def test_ablated_probability_matches_exact_attribution(smolvlm, explanation):
    target, ablation = explanation.target, explanation.sweep[1].top
    effects = interp.attribute_components(
        smolvlm,
        target.caption,
        mention=target.mention,
        components=build_random_sae(),
        verify_top=65,
    )
    row = effects.table.query("component == 'latent'").nsmallest(1, "estimated_effect").iloc[0]
    assert ablation.latents == [row["index"]]
    assert math.log(ablation.probability) == pytest.approx(
        effects.metric + row["exact_effect"], abs=1e-3
    )


def test_controls_ablate_as_many_active_latents(explanation):
    effects = explanation.effects
    rows = effects.table.query("component == 'latent'").set_index("index", drop=False)
    for count, row in explanation.sweep.items():
        for control in row.controls:
            assert len(set(control.latents)) == count
            assert (
                effects.get_position_effects(rows.loc[control.latents[0]]).activation.iloc[-1] > 0
            )


@pytest.mark.parametrize(
    ("has_mention", "phrase"), [(True, "still has it"), (False, "and removes")]
)
def test_finding_states_whether_the_word_remains(explanation, has_mention, phrase):
    assert phrase in describe_finding(replace_top_ablation(explanation, has_mention=has_mention))[1]


def test_finding_reports_a_substituted_hallucination(explanation):
    output = replace(explanation.main_row.top.output, text="a handbag")
    assert "handbag" in describe_finding(replace_top_ablation(explanation, output=output))[-1]


def test_finding_says_when_the_word_is_not_hallucinated(explanation):
    target = explanation.target._replace(objects={explanation.target.mention.category})
    faithful = replace(explanation, target=target)
    assert describe_finding(faithful)[0].startswith("No hallucination was found")


@pytest.mark.slow
def test_demo_writes_its_page_and_prints_json(page_path, capsys):
    assert main(["demo", "--json"]) == 0
    conditions = [row["condition"] for row in json.loads(capsys.readouterr().out)]
    assert conditions == ["baseline", "top latents"]
    page = page_path.read_text("utf-8")
    assert all(text in page for text in ("Why did", "model-labelled", "NASA", "Random latents"))
    assert str(page_path.parent) not in page


@pytest.mark.slow
def test_demo_runs_in_bfloat16(page_path, monkeypatch):
    hf_model, processor = build_tiny_smolvlm()
    model = interp.HookedVLM(hf_model.bfloat16(), processor)
    monkeypatch.setattr(assets, "load_model", lambda: model)
    assert main(["demo"]) == 0
    assert all(text in page_path.read_text("utf-8") for text in ("in bfloat16", "Random latents"))


@pytest.mark.slow
def test_demo_without_a_mention_says_so(page_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "select_target", lambda captions: None)
    assert main(["demo"]) == 0
    assert "no word to explain" in capsys.readouterr().out
    assert "no word to explain" in page_path.read_text("utf-8")


@pytest.mark.slow
def test_demo_mines_latents_on_the_data_argument(page_path, data):
    assert main(["demo", "--data", str(data / "coco"), "--mine", "100"]) == 0
    assert "just now, on 100 other images" in page_path.read_text("utf-8")
