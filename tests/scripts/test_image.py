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


def install_torch(machine, **versions):
    machine.add("bin/python3", "")
    machine.add("venv/bin/python", 'echo "$@"')
    return machine.run("docker/install_torch.sh", "npu", machine.home / "venv", **versions)


@pytest.mark.parametrize(
    ("cann", "torch", "given", "expected"),
    [
        ("9.1.0", "2.12.0", "", "2.12.0"),
        ("9.1.0", "2.7.1", "", "2.7.1.post8"),
        ("9.1.0", "2.10.0", "", "2.10.0.post4"),
        ("8.5.0", "2.9.0", "", "2.9.0"),
        ("9.2.0", "2.12.0", "2.12.0.post2", "2.12.0.post2"),
    ],
)
def test_the_ascend_image_takes_the_torch_npu_of_its_cann(machine, cann, torch, given, expected):
    result = install_torch(machine, CANN_VERSION=cann, TORCH_VERSION=torch, TORCH_NPU_VERSION=given)
    assert f"torch-npu=={expected}" in result.stdout.split()


@pytest.mark.parametrize(
    ("cann", "given", "expected"), [("9.1.0", "", "3.2.2"), ("8.5.0", "3.2.1", "3.2.1")]
)
def test_the_ascend_image_has_triton(machine, cann, given, expected):
    result = install_torch(machine, CANN_VERSION=cann, TORCH_VERSION="2.9.0", TRITON_VERSION=given)
    assert result.stdout.split()[-2:] == ["pybind11", f"triton-ascend=={expected}"]


@pytest.mark.parametrize(("cann", "advice"), [("9.1.0", "2.7.1.post8"), ("7.0.0", "CANN releases")])
def test_an_unknown_pair_is_refused_before_anything_is_installed(machine, cann, advice):
    result = install_torch(machine, CANN_VERSION=cann, TORCH_VERSION="2.8.0")
    assert (result.returncode, result.stdout) == (2, "")
    assert advice in result.stderr


def test_the_ascend_build_stage_sees_the_cann_version():
    """An argument from before the first FROM is unset in a stage that does not name it again."""
    stage = (ROOT / "scripts/docker/npu.Dockerfile").read_text().split("\nFROM ")[1]
    assert "\nARG CANN_VERSION\n" in stage.partition("RUN")[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_last_stage_has_the_compilers_that_torch_calls(device):
    stage = (ROOT / f"scripts/docker/{device}.Dockerfile").read_text().rpartition("\nFROM ")[2]
    assert {"gcc", "g++", "libc6-dev"} <= set(stage.split())


@pytest.mark.parametrize(("working", "missing"), [("g++", "gcc"), ("gcc", "g++")])
def test_the_check_fails_without_a_compiler(machine, working, missing):
    for name, script in {"python": "", working: "", missing: "exit 127"}.items():
        machine.add(f"bin/{name}", script)
    result = machine.run("docker/check.sh", "cpu")
    assert result.returncode == 1
    assert f"torch needs {missing}" in result.stderr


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
