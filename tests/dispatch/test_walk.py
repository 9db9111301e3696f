import pytest
import torch

from apex_adapt.dispatch import _walk
from apex_adapt.dispatch._column import Column
from apex_adapt.optimizers import FusedSGD
from tests.training import Twins


@pytest.fixture(params=["native", "python"], autouse=True)
def _each_walker(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(_walk, "_walker", None)
        for name, function in _walk.IN_PYTHON.items():
            monkeypatch.setattr(_walk, name, function)
    elif not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no DLPack exchange interface")
    assert _walk.is_native() == (request.param == "native")


def test_addresses_are_torchs_and_zero_without_storage():
    tensors = [torch.ones(9)[3:], torch.ones(()), torch.ones(2, 3).t(), torch.empty(0)] * 5
    assert list(Column.of(tensors).addresses) == [x.data_ptr() for x in tensors]
    assert list(Column.of([tensors[0], torch.ones(2).to_sparse()]).addresses)[1:] == [0]


@pytest.mark.parametrize(
    "edit",
    [torch.clone, torch.t, lambda x: x[:2], lambda x: x.view(torch.bfloat16), lambda x: x.view(16)],
)
def test_any_other_view_is_a_change(edit):
    column = Column.of(torch.ones(4, 4, dtype=torch.float16) for _ in range(3))
    column.tensors[1].add_(1)
    assert not column.changed()
    column.tensors[1].data = edit(column.tensors[1])
    assert column.changed()


def test_lists_are_compared_by_identity():
    first, second = torch.ones(1), torch.ones(1)
    assert _walk.same_objects([first, second], [first, second])
    assert not _walk.same_objects([first, first], [first, second])
    assert not _walk.same_objects([first], [first, second])


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_training_is_the_same_either_way(opt_level, combine_grad):
    twins = Twins(opt_level=opt_level, combine_grad=combine_grad)
    twins.iterate(0, 1, idle=[1])
    twins.iterate(2, 3)
    twins.check()


@pytest.mark.parametrize(
    ("shape", "loss", "grad"),
    [
        ((400,), lambda x: x.sgn().sum(), 0.0),  # a zero with no memory
        ((), lambda x: (torch.complex(torch.ones(()), x).conj() * 2j).real, 2.0),  # -2, negated
    ],
)
def test_a_gradient_whose_values_are_not_in_its_memory_is_read_right(shape, loss, grad):
    param = torch.nn.Parameter(torch.ones(shape))
    optimizer = FusedSGD([param], lr=0.25)
    for _ in range(2):
        optimizer.zero_grad()
        loss(param).backward()
        optimizer.step()
    assert torch.equal(param, torch.full(shape, 1 - 0.5 * grad))


def test_the_values_of_dicts_are_compared_by_identity():
    first, second = torch.ones(1), torch.ones(1)
    dicts = [{"a": first}, {}, {"a": second, "b": first}]
    assert _walk.hold_same_values(dicts, [first, second, first])
    for other in ([first, first, first], [first, second], [first, second, first, first]):
        assert not _walk.hold_same_values(dicts, other)


def test_versions_are_those_that_torch_reports():
    tensors = [
        torch.ones(2),
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(4)[1:],
        torch.eye(2).to_sparse(),
    ]
    for writes, tensor in enumerate(tensors):
        for _ in range(100 * writes):
            tensor.detach().mul_(1)
    assert _walk.versions(tensors) == [tensor._version for tensor in tensors]
    assert _walk.versions(tensors)[:3] == [0, 100, 200]
    with torch.inference_mode(), pytest.raises(RuntimeError, match="Inference tensors"):
        _walk.versions([torch.ones(1)])
