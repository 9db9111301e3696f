import codecs
import dataclasses
import re

import pytest
import torch

import apex_adapt
from apex_adapt import amp
from apex_adapt.dispatch import ProfileError
from apex_adapt.dispatch._profile import load_profile
from tests.training import ROOT, backward, build, mlp, mlp_loss, train

FIXTURE = ROOT / "tests/fixtures/profile_v1.yaml"


def test_the_first_format_still_takes_effect():
    model = mlp()
    optimizer = build("FusedSGD", model.parameters())
    amp.initialize(model, optimizer, profile=FIXTURE, verbosity=0)
    assert torch.ones(2, requires_grad=True).softmax(0).dtype == torch.bfloat16
    assert apex_adapt.collectives() == "mpi"
    assert re.search(r"sgd +reference: set by", apex_adapt.explain())
    assert amp.get_loss_scale() == 10_000
    train(model, optimizer, range(2))
    assert amp.get_loss_scale() == 20_000
    assert model[0].bias.grad.storage_offset() == 128
    backward(mlp_loss(model, 0) * torch.inf, optimizer)
    assert amp.get_loss_scale() == 5_000


def test_explicit_arguments_beat_the_profile():
    given = {"half_dtype": torch.float16, "dynamic_init_scale": 4, "combine_grad": False}
    model = amp.initialize(mlp(), opt_level="O2", profile=FIXTURE, verbosity=0, **given)
    assert (model[0].weight.dtype, amp.get_loss_scale()) == (torch.float16, 4)
    assert not amp._amp_state.opt_properties.combine_grad


def test_the_order_of_choice(monkeypatch):
    monkeypatch.delenv("APEX_ADAPT_PROFILE", raising=False)
    apex_adapt.use_profile(None)
    assert "cpu (the best match" in apex_adapt.explain()
    assert apex_adapt.device() == torch.device("cpu")
    monkeypatch.setenv("APEX_ADAPT_PROFILE", str(FIXTURE))
    apex_adapt.use_profile(None)
    assert "profile_v1.yaml (set by APEX_ADAPT_PROFILE)" in apex_adapt.explain()
    apex_adapt.use_profile("reference")
    assert "reference (set by use_profile)" in apex_adapt.explain()
    amp.initialize(mlp(), profile="cpu", verbosity=0)
    assert "cpu (set by amp.initialize)" in apex_adapt.explain()


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_shipped_profiles_default_to_fp16(name):
    assert load_profile(name).half_dtype == torch.float16


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: text.replace("true", "Yes").replace("1e4", '"1.0E+4"').encode(),
        lambda text: text.replace("[tanh]", "tanh").replace("bfloat16\n", "BF16\n").encode(),
    ],
)
def test_ways_of_saving_a_file_do_not_matter(save, write_profile):
    loaded = load_profile(write_profile(save(FIXTURE.read_text())))
    assert dataclasses.replace(loaded, name=str(FIXTURE)) == load_profile(FIXTURE)


def test_extends_merges_sections_and_is_relative_to_the_file(write_profile, monkeypatch):
    write_profile("extends: cpu\nloss_scale: {init: 8, window: 5}\ncasts: {half: exp}", "base.yaml")
    path = write_profile("extends: base.yaml\nloss_scale: {init: 2}\ncasts: {float: [exp, tanh]}")
    monkeypatch.chdir(ROOT)
    profile = load_profile(path)
    assert (profile.backend, profile.casts) == ("cpu", {"exp": "float", "tanh": "float"})
    assert [profile.loss_scale[key] for key in ("init", "window", "growth_factor")] == [2, 5, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "extends: cpu\nhalf_dtyp: bf16",
            r":2: unknown key 'half_dtyp'. Did you mean 'half_dtype'",
        ),
        ("loss_scale:\n  init: 2\n  windw: 3", r":3: loss_scale: unknown key .* mean 'window'"),
        ("loss_scale:\n  init: 1,024", r":2: loss_scale: init: expected a number"),
        ("loss_scale: {window: 2.5}", r":1: .*whole number"),
        ("loss_scale: {init: .inf}", r":1: .*expected a number"),
        ("loss_scale: {min: 1e9}", r": loss_scale: min is above max"),
        ("loss_scale: 128", r":1: loss_scale: expected `key: value`"),
        ("combine: {alignment: 24}", r":1: .*power of two"),
        ("half_dtype: float32", r":1: half_dtype: unknown value .* mean 'float16'"),
        ("half_dtype: bf16\nsupports_bfloat16: no", r": half_dtype is bfloat16, but"),
        ("strict:", r":1: strict: expected a single value, found nothing"),
        ("strict: true\nstrict: false", r":2: 'strict' is given twice"),
        ("backend: cpuu", r":1: backend: unknown backend .* mean 'cpu'"),
        ("ops: {adamw: reference}", r":1: ops: unknown op .* mean 'adam'"),
        ("casts:\n  half:\n  - sofmax", r":3: casts: half: torch has no op .* mean 'softmax'"),
        ("casts: {half: exp, float: exp}", r":1: .*in both half and float"),
        ("new_key: 1\nversion: 2", r":2: .*newer apex-adapt"),
        ("\nextends: nowhere.yaml", r":2: extends: 'nowhere.yaml' is neither"),
        ("combine:\n\tdefault: true", r":2: not valid YAML.*spaces, not tabs"),
        ("strict: true\n---\nstrict: false", r":2: not valid YAML"),
        ("extends:\u00a0cpu\nstrict: true", r":2: not valid YAML.*no-break space"),
        ("- cpu", r":1: expected `key: value`"),
        ("# nothing", r": the file is empty"),
        (b"strict: true\n# caf\xe9", r":2: .*UTF-8"),
        ("strict: !!python/name:os.getcwd ''", r":1: a profile takes no tags"),
        ("match: " + "[" * 5000, r":1: a profile may nest at most 8"),
        ("match: {a: &a x, b: [" + "*a, " * 40 + "]}", r":1: a profile may use at most 32"),
        ("match: &a {x: *a}", r":1: match: x: expected a single value"),
        ("#" * 70_000, r": a profile may hold at most 65536"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_profile_is_refused_with_its_file_and_line(text, message, write_profile):
    apex_adapt.use_profile("reference")
    path = write_profile(text)
    with pytest.raises(ProfileError, match=re.escape(str(path)) + message):
        apex_adapt.use_profile(path)
    assert "profile      reference" in apex_adapt.explain()


def test_a_cycle_is_named(write_profile):
    write_profile("extends: b.yaml", "a.yaml")
    with pytest.raises(ProfileError, match=r"cycle: .*b\.yaml -> .*a\.yaml -> .*b\.yaml"):
        load_profile(write_profile("extends: ./a.yaml", "b.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("match: {machine: 'sparc*'}", r"wants machine sparc\*, and this machine has"),
        ("match: {mashine: x}", "reports no 'mashine'. Did you mean 'machine'"),
        ("overflow_check: status_register", "no such register"),
    ],
)
def test_a_profile_for_other_hardware_is_refused(text, message, write_profile):
    with pytest.raises(ProfileError, match=message):
        apex_adapt.use_profile(write_profile(f"extends: cpu\n{text}"))


def test_match_compares_numbers(write_profile):
    profile = load_profile(write_profile("match: {version: ['>= 8.6', '<2']}"))
    assert [profile.mismatch({"version": v}) is None for v in (1, 8.0, 8.6, 12)] == [1, 0, 1, 1]


def test_bfloat16_is_refused_where_the_hardware_lacks_it(write_profile):
    with pytest.raises(RuntimeError, match="has no bfloat16"):
        amp.initialize(mlp(), half_dtype="bf16", profile=write_profile("supports_bfloat16: false"))
