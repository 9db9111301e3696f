"""What `apex-adapt run` does on a CPU, as tests that run under it."""

import io
import pickle
import subprocess
import sys
import threading
import zipfile
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_adapt_backends.cuda import _diagnosis

CPU = torch.zeros(()).device
vendors = pytest.mark.parametrize("vendor", ["cuda", "npu"])


def as_library(source):
    scope = {"__name__": "library", "torch": torch}
    exec(compile(source, "/env/site-packages/library.py", "exec"), scope)
    return scope["answer"]


def test_a_library_finds_no_torch_npu_before_the_script_imports_it():
    assert as_library("answer = hasattr(torch, 'npu')") is False
    with pytest.raises(ModuleNotFoundError):
        as_library("import torch_npu")
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert as_library("import torch_npu; answer = torch_npu.npu") is torch.npu


def test_the_stand_in_for_torch_npu_hides_no_gpu_from_our_backend(monkeypatch):
    import torch_npu  # noqa: F401

    monkeypatch.setattr(_diagnosis, "cuda", SimpleNamespace(is_available=lambda: True))
    assert _diagnosis.missing_gpu(None) is None


@vendors
def test_the_script_is_told_of_its_device_and_a_library_the_truth(vendor):
    namespace = f"torch.{vendor}"
    ask = f"{namespace}.is_available(), {namespace}.device_count(), torch.ones(1).is_{vendor}"
    assert eval(ask) == (True, 1, True)
    assert as_library(f"answer = {ask}") == (False, 0, False)
    act = f"{namespace}.set_device(0); answer = torch.ones(1).{vendor}().to('{vendor}:0').device"
    assert as_library(act) == CPU


@vendors
def test_every_way_to_name_a_device_leads_to_the_cpu(vendor):
    x, card = torch.ones(2), f"{vendor}:1"
    made = [
        torch.zeros(2, device=card),
        torch.randn_like(x, device=vendor),
        torch.empty(2, pin_memory=True),
        torch.rand(2, generator=torch.Generator(card), device=torch.device(vendor, 1)),
        torch.tensor(1, device=0),
        x.new_ones(2, device=card),
        x.to(card, torch.half),
        x.to(device=torch.device(card)),
        x.to(0).pin_memory(),
        x.type(f"torch.{vendor}.HalfTensor"),
        x.type(getattr(torch, vendor).LongTensor),
        getattr(x, vendor)(1, non_blocking=True),
        getattr(nn.Linear(1, 1, device=card).to(card), vendor)().weight,
        x.new(2, device=card),
        getattr(nn.utils.rnn.pack_sequence([x]), vendor)().data,
    ]
    thread = threading.Thread(target=lambda: made.append(x.to(card)))
    thread.start()
    thread.join()
    assert [tensor.device for tensor in made] == [CPU] * 16
    assert [made[i].dtype for i in (6, 9, 10)] == [torch.half, torch.half, torch.long]


@vendors
def test_a_module_may_have_a_to_of_its_own(vendor):
    class Net(nn.Linear):
        def to(self, device):
            return getattr(self, device)()

    assert Net(1, 1).to(vendor).weight.device == CPU


def test_a_format_cast_changes_nothing_however_it_is_spelled():
    x = torch.ones(2)
    assert x.npu_format_cast(29) is torch.npu_format_cast(x, 29) is x


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_scripted_model_loads_onto_a_card():
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Linear(1, 1)), saved)
    assert torch.jit.load(io.BytesIO(saved.getvalue()), "cuda:0").weight.device == CPU


def test_a_checkpoint_from_a_gpu_loads():
    saved, retagged = io.BytesIO(), io.BytesIO()
    torch.save(torch.arange(3), saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(retagged, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"))
    assert b"cuda:3" in retagged.getvalue()
    for location in (None, "npu:0", {"cuda:3": "cuda:0"}):
        loaded = torch.load(io.BytesIO(retagged.getvalue()), map_location=location)
        assert loaded.tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@vendors
def test_native_mixed_precision_works(vendor):
    native, weight = getattr(torch, vendor).amp, nn.Parameter(torch.ones(2, 2))
    in_fp32 = torch.amp.custom_fwd(lambda _, x: x @ x, device_type=vendor, cast_inputs=torch.float)
    for autocast in (native.autocast(), torch.autocast(vendor)):
        with autocast:
            assert (weight @ weight).dtype is torch.float16
            assert torch.is_autocast_enabled()
            assert in_fp32(SimpleNamespace(), weight.half()).dtype is torch.float32
    optimizer = torch.optim.SGD([weight], 1)
    for scaler in (native.GradScaler(init_scale=8), torch.amp.GradScaler(init_scale=8)):
        scaler.scale(weight.sum() * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), weight.sum()) == (4, 4)


def test_ascends_static_scaler_keeps_its_scale():
    weight = nn.Parameter(torch.ones(1))
    scaler = torch.npu.amp.GradScaler(init_scale=8, dynamic=False)
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(torch.optim.SGD([weight], 1))
    scaler.update()
    assert (scaler.get_scale(), weight.item()) == (8, 1)


def test_events_seeds_and_memory_are_the_hosts():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.device(0), torch.cuda.nvtx.range("draw"):
        torch.cuda.manual_seed_all(5)
        state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    end.record()
    torch.cuda.set_rng_state(state)
    assert first.equal(torch.rand(3))
    assert first.equal(torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert start.elapsed_time(end) > 0
    total = torch.cuda.get_device_properties(0).total_memory
    assert 2**26 < torch.cuda.memory_allocated() < total
    assert 2**26 < torch.cuda.max_memory_allocated() < total


@vendors
def test_the_rarer_questions_on_seeds_and_memory_are_answered(vendor):
    namespace = getattr(torch, vendor)
    torch.cuda.random.manual_seed(7)
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(3, device=vendor)
    assert first.equal(torch.rand(3))
    assert namespace.initial_seed() == 7
    namespace.seed_all()
    assert namespace.initial_seed() != 7
    free, total = namespace.mem_get_info()
    assert 0 < free < total
    assert 2**26 < namespace.max_memory_cached() <= torch.cuda.memory.max_memory_reserved()
    assert "MiB resident" in namespace.memory_summary()
    assert not namespace.is_current_stream_capturing()


def test_nvidias_profiler_is_switched_to_no_effect():
    assert torch.cuda.cudart().cudaProfilerStart() is torch.cuda.profiler.stop() is None


def test_the_script_finds_either_vendors_collectives_and_a_library_the_truth():
    assert (dist.is_nccl_available(), dist.is_hccl_available()) == (True, True)
    assert as_library("answer = hasattr(torch.distributed, 'is_hccl_available')") is False


@pytest.mark.parametrize("backend", ["NCCL", "hccl", "cpu:gloo,cuda:nccl"])
def test_either_vendors_collectives_become_gloo(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert "gloo" in dist.get_backend(dist.new_group([0], backend="nccl"))
    finally:
        dist.destroy_process_group()


def test_the_rest_of_torch_still_works():
    def function(x: torch.Tensor, device: torch.device):
        return torch.ones(2, device=torch.device("cpu")) + x.to(device)

    def hard_coded(x):
        return torch.ones(2, device="cuda") + x.cuda().to(torch.device("cuda"))

    with torch.device("meta"):
        assert nn.Linear(1, 1).weight.is_meta
    assert isinstance(CPU, torch.device)
    assert pickle.loads(pickle.dumps([CPU, torch.zeros])) == [CPU, torch.zeros]
    assert torch.compile(hard_coded, backend="eager", fullgraph=True)(torch.ones(2)).sum() == 4
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(function)(torch.ones(2), CPU).sum() == 4


def test_apex_is_ours_and_has_its_metadata():
    from apex import amp

    assert amp.initialize.__module__.startswith("apex_adapt.")
    assert metadata.version("apex") == "0.1+adapt"


def test_a_child_process_is_redirected_and_keeps_its_own_sitecustomize():
    code = "import sitecustomize, torch; print(sitecustomize.MINE, torch.ones(1).cuda().device)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True cpu\n"
