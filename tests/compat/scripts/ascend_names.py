"""What Ascend scripts take for granted, as tests that run under `apex-adapt run` on a CPU.

They run in order, since the first imports decide what the script is told.
"""

import importlib.util
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from apex_adapt import amp
from apex_adapt.compat._npu_ops import OPS
from benchmarks import zoo


def about_cuda():
    return torch.cuda.is_available(), torch.cuda.device_count(), torch.ones(1).is_cuda


def test_a_script_for_ascend_finds_no_cuda_until_it_imports_transfer_to_npu():
    assert (about_cuda(), str(torch.ones(1).type())) == ((True, 1, True), "torch.cuda.FloatTensor")
    import torch_npu  # noqa: F401

    assert (about_cuda(), str(torch.ones(1).type())) == ((False, 0, False), "torch.npu.FloatTensor")
    assert (torch.npu.is_available(), torch.ones(1).is_npu) == (True, True)
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

    assert about_cuda() == (True, 1, True)


def test_a_type_name_equals_that_of_either_vendor_and_is_saved_as_a_string():
    name = torch.ones(1).half().type()
    assert all(name == f"torch.{place}HalfTensor" for place in ("", "cuda.", "npu."))
    assert name != "torch.cuda.FloatTensor"
    assert torch.ones(1).type(name).dtype is torch.half
    assert type(pickle.loads(pickle.dumps(name))) is str


def test_each_op_has_every_spelling():
    import torch_npu

    for name, op in OPS.items():
        assert getattr(torch_npu, name) is getattr(torch, name) is op
    x = torch.randn(2, 3)
    assert x.npu_confusion_transpose((1, 0), (6,), transpose_first=True).equal(x.t().flatten())
    assert torch_npu.npu_dropout_gen_mask([8], 0.5, device="npu:0").is_cpu


def test_amp_can_give_an_op_a_cast():
    import torch_npu

    amp.register_float_function(torch_npu, "fast_gelu")
    model = amp.initialize(nn.Linear(2, 2), opt_level="O1", verbosity=0)
    assert torch_npu.fast_gelu(model(torch.ones(2))).dtype is torch.float32
    amp.reset()


def test_what_is_missing_is_named_with_what_to_use():
    import torch_npu

    with pytest.raises(AttributeError, match=r"torch_npu\.npu_lstm exists only.*torch\.nn\.LSTM"):
        torch_npu.npu_lstm()
    with pytest.raises(AttributeError, match=r"torch\.npu_get_float_status .*torch\.isfinite"):
        torch.npu_get_float_status()
    with pytest.raises(ImportError, match=r"module\.BiLSTM .*bidirectional=True"):
        from torch_npu.contrib.module import BiLSTM  # noqa: F401
    assert importlib.util.find_spec("torch_npu.dynamo") is None


def test_nine_in_ten_models_of_ascends_zoo_find_every_name():
    assert zoo.least_share(zoo.missing_names()) >= 0.9


def test_class_labels_may_be_int32():
    scores, labels = torch.randn(5, 3), torch.tensor([0, 2, 1, -100, 0])
    for loss in (nn.CrossEntropyLoss(label_smoothing=0.1), nn.NLLLoss(), F.cross_entropy):
        assert_close(loss(scores, target=labels.int()), loss(scores, labels))
    assert F.one_hot(labels[:3].int()).equal(F.one_hot(labels[:3]))


def test_the_utilities_describe_a_chip_with_inf_and_nan():
    from torch.npu.utils import is_support_inf_nan, npu_check_overflow

    values = [1.0, torch.nan, torch.full([9], 6e4).half(), torch.tensor([1, torch.inf])]
    assert is_support_inf_nan()
    assert list(map(npu_check_overflow, values)) == [False, True, False, True]


def test_each_profiler_records_torchs_trace(tmp_path):
    from torch_npu import profiler
    from torch_npu.utils.profiler import Profile

    with torch.autograd.profiler.profile(use_npu=True) as recorded, torch.npu.profile(tmp_path):
        torch.ones(2).cumsum(0)
    assert "aten::cumsum" in recorded.key_averages().table()

    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path / "a"), analyse_flag=True),
        experimental_config=profiler._ExperimentalConfig(
            profiler_level=profiler.ProfilerLevel.Level1
        ),
    ):
        torch.ones(2).cumsum(0)

    def step(op):
        stepped = Profile(start_step=2, save_path=str(tmp_path / "b"), profile_type="TORCH")
        stepped.start()
        op(torch.ones(2), 0)
        stepped.end()

    step(torch.cumprod)
    with pytest.raises(SystemExit):
        step(torch.cumsum)
    traces = [path.read_text() for path in tmp_path.glob("?/*.json")]
    assert [("cumsum" in text, "cumprod" in text) for text in traces] == [(True, False)] * 2


def test_torch_npus_optimizers_differ_from_apexs_where_the_real_ones_do():
    from torch_npu import optim

    weight = nn.Parameter(torch.ones(3))
    group = optim.NpuFusedBertAdam([weight], lr=0.1).param_groups[0]
    assert (group["b2"], group["max_grad_norm"]) == (0.999, 1.0)
    optimizer = optim.NpuFusedRMSpropTF([weight], lr=0.1, momentum=0.5)
    (3 * weight).sum().backward()
    optimizer.step()
    assert_close(weight.detach(), torch.full([3], 1 - 0.3 / (0.9 + 0.1 * 9) ** 0.5))


def test_the_prefetcher_ends_with_two_nones():
    from torch_npu.contrib.module.prefetcher import Prefetcher

    batches = Prefetcher([(torch.tensor(1), torch.tensor(2))])
    assert (batches.next(), batches.next()) == ((1, 2), (None, None))


def test_contribs_functions_have_their_older_paths_too():
    from torch.contrib.npu.optimized_lib import function

    boxes, unit = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 0.5]]), torch.tensor([[0, 0, 1, 1]])
    overlaps = function.npu_iou(boxes, unit, is_normalized=True)
    assert_close(overlaps, torch.tensor([[1], [0.5]]), rtol=1e-3, atol=0)
    assert function.npu_fast_condition_index_put(unit, unit > 0, 7).tolist() == [[0, 0, 7, 7]]
    assert torch.npu.default_generators[1] is torch.default_generator


def test_torchs_sync_batch_norm_runs_under_ddp():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        synced, plain, x = nn.SyncBatchNorm(3), nn.BatchNorm1d(3), torch.randn(4, 3)
        assert_close(nn.parallel.DistributedDataParallel(synced, device_ids=[0])(x), plain(x))
        assert_close(synced.state_dict(), plain.state_dict())
    finally:
        dist.destroy_process_group()
