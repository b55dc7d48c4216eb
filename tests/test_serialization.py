"""Equality, digests and files of interventions, including classes that users define."""

import copy
import dataclasses
import enum
import math
import os
import subprocess
import sys

import pytest
import torch
from tiny_models import build_direction, build_random_sae

import interp
from interp.core.tokens import Role
from interp.interventions import hashing
from interp.interventions.hashing import ContentHasher, UncacheableError
from interp.utils.tensor_files import read_tensor_file, write_tensor_file


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@dataclasses.dataclass(frozen=True)
class Selector:
    roles: tuple = (Role.IMAGE,)
    box: tuple | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Holder(interp.LogitEdit):
    value: object = None


def build_transcoder():
    from sae_lens import Transcoder, TranscoderConfig

    return Transcoder(TranscoderConfig(d_in=8, d_sae=16, d_out=4, apply_b_dec_to_input=False))


FIELD_VALUES = [
    *(None, True, 1, 1.0, "image", Role.IMAGE, Mode.ADD, Mode.MULTIPLY, math.inf, -math.inf),
    *(range(2, 8), range(2, 8, 2), (1, (2, (3,))), (1, 2, 3), frozenset("ab"), {"a": 1}),
    *(Selector(), Selector(box=(0.0, 1.5)), interp.Steer(build_direction(0), 1)),
    *(torch.ones(4, dtype=dtype) for dtype in (torch.bool, torch.int64, torch.bfloat16)),
    *(torch.ones(4), torch.ones(2, 2), torch.tensor(1.0), torch.empty(0), torch.eye(3)[:1, 1]),
]


def reload_interventions(interventions, directory):
    return interp.load_interventions(interp.save_interventions(interventions, directory / "edits"))


def test_every_field_type_round_trips_through_a_file(tmp_path):
    saes = [build_random_sae(), build_random_sae().bfloat16(), build_transcoder()]
    expected = [Holder(value=value) for value in (*FIELD_VALUES, *saes)]
    actual = reload_interventions(expected, tmp_path)
    assert actual == expected
    assert [type(edit.value) for edit in actual] == [type(edit.value) for edit in expected]
    assert [edit.digest for edit in actual] == [edit.digest for edit in expected]
    assert list(map(hash, actual)) == list(map(hash, expected))


def test_different_field_values_are_unequal_and_have_different_digests():
    saes = [build_random_sae(), build_random_sae("blocks.1.hook_mlp_out")]
    edits = [Holder(value=value) for value in (*FIELD_VALUES, *saes)]
    assert len({edit.digest for edit in edits}) == len(edits)
    assert [edits.count(edit) for edit in edits] == [1] * len(edits)


def test_a_shared_sae_is_saved_and_loaded_once(tmp_path):
    sae = build_random_sae()
    first, second = reload_interventions([interp.Ablate(sae, 1), interp.Ablate(sae, 2)], tmp_path)
    assert first.sae is second.sae


def test_editing_an_sae_through_data_changes_the_digest():
    edit = interp.Clamp(build_random_sae(), 3, 2.0)
    original = copy.deepcopy(edit)
    assert (edit.digest, len({edit, original})) == (original.digest, 1)
    edit.sae.W_dec.data[3] *= -1
    assert edit.digest != original.digest
    assert len({edit, original}) == 2


def test_editing_a_copied_direction_changes_the_digest():
    steer = interp.Steer(build_direction(0), 1)
    digest_and_hash = steer.digest, hash(steer)
    negated = copy.deepcopy(steer)
    negated.direction.neg_()
    assert negated.digest != digest_and_hash[0]
    assert {steer, negated} == {steer, interp.Steer(-build_direction(0), 1)}


def test_planning_a_sweep_reads_a_shared_sae_once(monkeypatch):
    sae, checksummed = build_random_sae(), []
    monkeypatch.setattr(hashing, "compute_tensor_checksum", lambda x: checksummed.append(x) or "")
    monkeypatch.setattr(torch, "equal", lambda *_: pytest.fail("weights were compared"))
    edits = {interp.Clamp(sae, index % 50, 1.0) for index in range(100)}
    assert (len(edits), len(checksummed)) == (50, 0)
    assert len(set(map(ContentHasher().compute_digest, edits))) == 50
    assert len(checksummed) == len(sae.state_dict())


SOURCE = """
import dataclasses, functools, math, torch, interp
OFFSET = torch.ones(3)
SETTINGS = {"power": 2, "names": {"a", "b", "c"}}
def is_odd(n): return n > 0 and is_even(n - 1)
def is_even(n): return n == 0 or is_odd(n - 1)
@functools.cache
def get_gain(base=1.5): return base * math.pi * is_even(4)
def build_clip(limit):
    return lambda x: x.clamp(max=limit)
clip = build_clip(7)
class Shift:
    def __init__(self, amount): self.amount = amount
    def __call__(self, x): return x + self.amount
shift = Shift(0.25)
probe = torch.nn.Linear(2, 1, bias=False)
torch.nn.init.constant_(probe.weight, 0.75)
class Base(interp.ResidualEdit):
    SCALE = 11
    @property
    def sign(self): return -1
@dataclasses.dataclass(frozen=True)
class Edit(Base):
    layer: int = 0
    roles: tuple = ("image",)
    @torch.no_grad()
    def apply(self, resid):
        if self.layer in {"x", "y", "z"}:
            return probe(resid)
        scaled = torch.abs(resid) * self.SCALE * self.sign
        return shift(clip(scaled + OFFSET)) ** SETTINGS["power"] * get_gain()
UNUSED = 100
"""


def define_edit(source, file_name="<cell>", module_name="__main__"):
    namespace = {"__name__": module_name}
    exec(compile(source, file_name, "exec"), namespace)
    return namespace["Edit"]()


def hash_source(source, *arguments):
    return ContentHasher().compute_digest(define_edit(source, *arguments))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.abs", "torch.exp"),
        ("torch.ones", "torch.zeros"),
        ('"power": 2', '"power": 3'),
        ("n > 0", "n > 1"),
        ("base=1.5", "base=2.5"),
        ("math.pi", "math.e"),
        ("build_clip(7)", "build_clip(8)"),
        ("Shift(0.25)", "Shift(0.5)"),
        ("x + self.amount", "x - self.amount"),
        ("0.75", "0.8"),
        ("SCALE = 11", "SCALE = 12"),
        ("return -1", "return 1"),
        ("layer: int = 0", "layer: int = 1"),
    ],
)
def test_editing_anything_that_a_class_reads_changes_its_digest(old, new):
    assert hash_source(SOURCE.replace(old, new)) != hash_source(SOURCE)


def test_the_digest_ignores_location_comments_and_unread_globals():
    moved = "\n\n# A comment.\n" + SOURCE.replace("UNUSED = 100", "UNUSED = 5").replace(
        "        scaled =", "\n        # Another.\n        scaled ="
    )
    assert hash_source(moved, "other.py", "tiny_models") == hash_source(SOURCE)


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    completed = subprocess.run(
        [sys.executable, "-c", f"{SOURCE}\nprint(Edit().digest)"],
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, "PYTHONHASHSEED": "7"},
    )
    assert completed.stdout.strip() == hash_source(SOURCE)


def test_a_helper_in_a_users_module_is_part_of_the_digest(monkeypatch):
    source = (
        SOURCE.replace("torch.abs(resid)", "tiny_models.build_direction(0)") + "import tiny_models"
    )
    original = hash_source(source)
    monkeypatch.setattr("tiny_models.build_direction", lambda seed: seed)
    assert hash_source(source) != original


@pytest.mark.parametrize(
    "expression",
    [
        "time.time()",
        "os.environ['GAIN']",
        "random.random()",
        "numpy.random.beta(1, 1)",
        "torch.randn_like(resid)",
        "torch.load('gain.pt')",
        "open('gain').read()",
        "next(COUNTER)",
        "globals()['UNUSED']",
    ],
)
def test_code_that_reads_external_state_has_no_key(expression):
    imports = "import itertools, numpy, os, random, time\nCOUNTER = itertools.count()\n"
    with pytest.raises(UncacheableError, match=r"Edit\.apply"):
        hash_source(imports + SOURCE.replace("torch.abs(resid)", expression))


def test_a_field_named_like_a_random_sampler_has_a_key():
    source = SOURCE.replace("torch.abs(resid)", "resid @ self.normal")
    assert hash_source(source) != hash_source(SOURCE)


def test_loading_needs_the_class_and_does_not_import_its_module(tmp_path, monkeypatch):
    marker = tmp_path / "imported"
    module_source = f"open({str(marker)!r}, 'w').close()"
    (tmp_path / "unimported_edits.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    record = {"class": {"module": "unimported_edits", "name": "Missing"}, "fields": {}}
    write_tensor_file(tmp_path / "edits", "interp", {"interventions": [record]}, {})
    with pytest.raises(ValueError, match=r"unimported_edits\.Missing is not defined"):
        interp.load_interventions(tmp_path / "edits")
    assert not marker.exists()


def test_loading_constructs_no_library_class(tmp_path):
    marker = tmp_path / "created"
    record = {
        "class": {"module": "logging", "name": "FileHandler"},
        "fields": {"filename": str(marker)},
    }
    write_tensor_file(tmp_path / "edits", "interp", {"interventions": [record]}, {})
    with pytest.raises(ValueError, match="is not defined"):
        interp.load_interventions(tmp_path / "edits")
    assert not marker.exists()


def test_loading_uses_the_latest_definition_and_defaults_for_new_fields(tmp_path):
    path = interp.save_interventions(define_edit(SOURCE), tmp_path / "edits")
    redefined = define_edit(
        SOURCE.replace("    layer: int = 0", "    gain: int = 3\n    layer: int = 0")
    )
    assert interp.load_interventions(path) == [redefined]


def test_a_users_class_may_share_its_name_with_a_built_in_one(tmp_path):
    user_class = dataclasses.make_dataclass("SkipNewline", [], bases=(Holder,), frozen=True)
    expected = [user_class(), interp.SkipNewline()]
    assert reload_interventions(expected, tmp_path) == expected


def test_a_corrupt_tensor_is_detected(tmp_path):
    path = interp.save_interventions(interp.Steer(build_direction(0), 1), tmp_path / "edits")
    assert read_tensor_file(path, "interp")[0]["format"] == 2
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(ValueError, match="corrupt"):
        interp.load_interventions(path)
