"""The two ways in which a backend serves a layer op: by a registered function, or by a method."""

import re

import pytest
import torch
from torch.testing import assert_close

import apex_adapt
from apex_adapt import layers
from apex_adapt.dispatch import Backend, FallbackError, Objection, _runtime
from apex_adapt.dispatch._registry import load_backend
from apex_adapt_backends.cpu import CpuBackend
from apex_adapt_backends.reference import ReferenceBackend
from tests.layers.samples import SAMPLES, result_and_gradients


@pytest.fixture
def as_the_cpu_backend(monkeypatch, profile_keys):
    def use(backend):
        def load(name):
            return backend if name == "cpu" else load_backend(name)

        apex_adapt.use_profile(None)
        monkeypatch.setattr(_runtime, "load_backend", load)
        profile_keys(strict=True)

    return use


@pytest.mark.parametrize("base", [Backend, CpuBackend, ReferenceBackend])
def test_methods_with_the_signatures_of_version_0_1_serve_their_ops(base, as_the_cpu_backend):
    calls = []

    class Released(base):
        def norm(self, x, weight, bias, eps, centered, dtype):
            calls.append("norm")
            helper = ReferenceBackend() if base is Backend else super()
            return helper.norm(x, weight, bias, eps, centered=centered, dtype=dtype)

        def norm_backward(self, dy, saved, mean, rstd, w, b, eps, centered, dtype, from_output):
            calls.append("norm_backward")
            helper = ReferenceBackend() if base is Backend else super()
            return helper.norm_backward(
                dy, saved, mean, rstd, w, b, eps, centered, dtype, from_output
            )

    function, (x, weight) = SAMPLES["rms_norm"](torch.float32)
    expected = result_and_gradients(function, [x, weight])
    as_the_cpu_backend(Released())
    assert_close(result_and_gradients(function, [x, weight]), expected)
    frozen = result_and_gradients(lambda x: function(x, weight.detach()), [x])
    assert_close(frozen[1][0], expected[1][0])
    assert calls == ["norm", "norm_backward"] * 2


def test_a_registered_function_serves_its_class_and_subclasses_alone(as_the_cpu_backend):
    class Base(Backend):
        pass

    class Derived(Base):
        pass

    @Base.implements("gated")
    def gated(gate, up, activation):
        if up is None:
            raise Objection("takes no halves")
        return gate + up

    x = torch.ones(2, 4, requires_grad=True)
    as_the_cpu_backend(Derived())
    assert re.search(r"gated +cpu\n", apex_adapt.explain())
    y = layers.swiglu(x, x)
    assert_close(y, 2 * x)
    with pytest.raises(
        FallbackError, match="gated: backend 'cpu' does not implement gated_backward"
    ):
        y.sum().backward()
    with pytest.raises(FallbackError, match="gated: backend 'cpu' takes no halves"):
        layers.swiglu(x)
    as_the_cpu_backend(Backend())
    with pytest.raises(FallbackError, match="gated: backend 'cpu' does not implement it"):
        layers.swiglu(x, x)
