"""The commands that image.sh gives a container engine."""

import shlex

import pytest

from tests.training import ROOT

IMAGE = "docker/image.sh"


def command(machine, action, device, *options):
    result = machine.run(IMAGE, action, device, "--dry-run", *options)
    assert result.returncode == 0, result.stderr
    return shlex.split(result.stdout)


def values(words, option):
    return [value for name, value in zip(words, words[1:]) if name == option]


@pytest.mark.parametrize("device", ["cpu", "cuda", "npu"])
def test_a_build_passes_on_the_versions(machine, device):
    words = command(machine, "build", device, "--python=3.12", "--torch=2.9.0", "--arg=BASE=mine")
    assert words[:2] + words[-1:] == ["docker", "build", str(ROOT)]
    assert values(words, "--file") == [str(ROOT / f"scripts/docker/{device}.Dockerfile")]
    assert values(words, "--tag") == [f"apex-adapt:{device}"]
    expected = ["PYTHON_VERSION=3.12", "TORCH_VERSION=2.9.0", "BASE=mine"]
    assert values(words, "--build-arg") == expected


def test_a_dry_run_prints_exactly_what_a_run_does(machine):
    machine.add("bin/docker", 'printf "%s\\n" docker "$@"')
    options = ["--cards=0,1", "--tag=mine", "--with=--env=A=b c", "--", "python", "a b.py", "-h"]
    words = command(machine, "run", "cuda", *options)
    assert machine.run(IMAGE, "run", "cuda", *options).stdout.splitlines() == words
    assert values(words, "--volume") == [f"{machine.home}:/workspace"]
    assert words[-4:] == ["mine", "python", "a b.py", "-h"]
    assert "--env=A=b c" in words


@pytest.mark.parametrize(
    ("arguments", "gpus", "devices"),
    [
        (["cpu"], [], []),
        (["cuda"], ["all"], []),
        (["cuda", "--cards=1,2"], ['"device=1,2"'], []),
        (["cuda", "--engine=podman"], [], ["nvidia.com/gpu=all"]),
    ],
)
def test_a_run_passes_in_the_gpus(machine, arguments, gpus, devices):
    words = command(machine, "run", *arguments)
    assert (values(words, "--gpus"), values(words, "--device")) == (gpus, devices)


@pytest.mark.parametrize(
    "of_chip", ["devmm_svm hisi_hdc", "hisi_hdc ummu uburma"], ids=["a2", "950"]
)
def test_an_ascend_run_has_its_cards_and_the_hosts_driver(machine, of_chip):
    nodes = ["davinci2", "davinci5", "davinci_manager", *of_chip.split()]
    for node in (*nodes, "davinci7"):
        machine.add(f"dev/{node}", "")
    assert len(values(command(machine, "run", "npu"), "--device")) == len(nodes) + 1
    words = command(machine, "run", "npu", "--cards=2,5")
    assert values(words, "--device") == [str(machine.dev / node) for node in nodes]
    paths = [
        "/usr/local/dcmi",
        "/usr/local/bin/npu-smi",
        "/usr/local/Ascend/driver/lib64",
        "/usr/local/Ascend/driver/version.info",
        "/etc/ascend_install.info",
    ]
    assert values(words, "--mount") == [f"type=bind,source={p},target={p},readonly" for p in paths]


@pytest.mark.parametrize(
    ("versions", "requirement"),
    [({}, "torch-npu==2.12.0"), ({"TORCH_NPU_VERSION": "2.12.0.post2"}, "torch-npu==2.12.0.post2")],
)
def test_the_ascend_image_pins_torch_npu_exactly(machine, versions, requirement):
    """Each post release of torch_npu is for another CANN."""
    machine.add("bin/python3", "")
    machine.add("venv/bin/python", 'echo "$@"')
    script, venv = "docker/install_torch.sh", machine.home / "venv"
    installs = machine.run(script, "npu", venv, TORCH_VERSION="2.12.0", **versions).stdout
    assert installs.split()[-1] == requirement


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("build", "Start with build or run"),
        ("build tpu", "cpu, cuda or npu"),
        ("build cpu", "docker is not installed"),
        ("build cpu --python=3.7", "Choose from 3.8"),
        ("build cpu --arg=CHIP=a3", "of the cpu image: PYTHON_VERSION BASE"),
        ("build cuda --cards=0", "build does not take --cards=0"),
        ("run cpu --torch=2.4.0", "run does not take --torch"),
        ("run cpu --engine=buildah", "run does not take --engine=buildah"),
        ("run cpu --cards=0", "--cards is for cuda and npu"),
        ("run npu --cards=first", "numbers such as 0,1"),
    ],
)
def test_a_bad_argument_is_named(machine, arguments, cause):
    assert cause in machine.refusal(IMAGE, *arguments.split())
