"""The parts of `apex.contrib` that rest on a facility of one device, on a device without it."""

import contextlib
import os
import struct
from types import SimpleNamespace

import pytest
import torch

from apex_adapt.compat._contrib import direct_storage, nccl_allocator

pytestmark = pytest.mark.usefixtures("apex")


@pytest.mark.parametrize(("suffix", "method"), [("", "data"), ("n", "data_no_gds")])
def test_a_direct_file_is_a_tensors_bytes_from_its_start(tmp_path, monkeypatch, suffix, method):
    from apex.contrib.gpu_direct_storage import GDSFile

    monkeypatch.setattr(direct_storage, "_CHUNK", 8)
    path, values = tmp_path / "tensor", torch.arange(8.0)
    with GDSFile(str(path), "w" + suffix) as file:
        getattr(file, f"save_{method}")(-values)
    with GDSFile(str(path), "w" + suffix) as file:
        getattr(file, f"save_{method}")(values[1:7].view(2, 3).T)
    assert struct.unpack("8f", path.read_bytes()) == (1, 2, 3, 4, 5, 6, -6, -7)
    weight = torch.zeros(9, requires_grad=True)
    with GDSFile(str(path), "r" + suffix) as file:
        load = getattr(file, f"load_{method}")
        load(weight[:3])
        load(weight[4:])
        for wrong, cause in [(weight, "has 32 bytes"), (weight[::2], "not one run")]:
            with pytest.raises(RuntimeError, match=cause):
                load(wrong)
        with pytest.raises(RuntimeError, match="needs mode 'w'"):
            file.save_data(weight)
    assert weight.tolist() == [1, 2, 3, 0, 1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="is closed"):
        load(weight)


@pytest.mark.parametrize(("mode", "cause"), [("r", "No such file"), ("a", "mode must be")])
def test_a_missing_file_or_an_unknown_mode_is_refused(tmp_path, mode, cause):
    with pytest.raises(RuntimeError, match=cause), direct_storage.GDSFile(f"{tmp_path}/x", mode):
        pass
    assert not list(tmp_path.iterdir())


def test_a_cpus_pool_is_plain_memory(monkeypatch):
    from apex.contrib import nccl_allocator

    monkeypatch.setattr(os, "environ", dict(os.environ))
    nccl_allocator.init()
    assert os.environ["NCCL_NVLS_ENABLE"] == "1"
    for context in (nccl_allocator.nccl_mem(), nccl_allocator.nccl_mem(None, False, "cpu")):
        with context, context:
            assert torch.ones(2).sum() == 2


def test_nccls_pool_is_registered_after_each_use(monkeypatch):
    """Against a mock of torch's calls, so it shows only their order."""
    calls = []

    @contextlib.contextmanager
    def use_mem_pool(pool, device):
        yield calls.append("begin")
        calls.append("end")

    def deregister(pool):
        if "register" not in calls:
            raise RuntimeError("not registered")
        calls.append("deregister")

    backend = SimpleNamespace(
        mem_allocator="nccl's",
        register_mem_pool=lambda pool: calls.append("register"),
        deregister_mem_pool=deregister,
    )
    driver = SimpleNamespace(use_mem_pool=use_mem_pool, MemPool=lambda x: SimpleNamespace(of=x))
    monkeypatch.setattr(nccl_allocator, "collectives", lambda: "nccl")
    monkeypatch.setattr(nccl_allocator, "driver", lambda: driver)
    monkeypatch.setattr(nccl_allocator, "_backend", lambda *_: backend)
    context = nccl_allocator.nccl_mem(device=0)
    for _ in range(2):
        with context:
            pass
    assert context.pool.of == "nccl's"
    assert calls == ["begin", "end", "register", "deregister", "begin", "end", "register"]


def test_torchsched_compiles_with_inductor(monkeypatch):
    from apex.contrib import torchsched
    from torch._inductor import compile_fx

    patches = []

    def inductor(graph, inputs, config_patches, **_):
        patches.append(config_patches)
        return graph

    monkeypatch.setattr(compile_fx, "compile_fx", inductor)
    monkeypatch.setattr(torch, "compile", torch.compile)
    with torchsched.config.patch(num_streams=2):
        assert torchsched.config.num_streams == 2
        options = dict(backend="torchsched", options={"epilogue_fusion": False})
        assert torch.compile(lambda x: x + 1, **options)(torch.ones(())) == 2
    assert (patches, torchsched.config.num_streams) == ([{"epilogue_fusion": False}], 8)
    torchsched.set_default_backend("eager")
    try:
        assert torch.compile(lambda x: x + 2)(torch.ones(())) == 3
    finally:
        torchsched.set_default_backend("inductor")
    assert len(patches) == 1
    for refused in (torchsched.get_backend, torchsched.set_default_backend):
        with pytest.raises(ValueError, match="'other'"):
            refused("other")
