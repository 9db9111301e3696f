"""How a backend serves a layer op."""

import re

import pytest
import torch
from torch.testing import assert_close

import apex_adapt
from apex_adapt import layers
from apex_adapt.dispatch import Backend, FallbackError, Objection, _runtime
from apex_adapt.dispatch._registry import load_backend


@pytest.fixture
def as_the_cpu_backend(monkeypatch, profile_keys):
    def use(backend):
        def load(name):
            return backend if name == "cpu" else load_backend(name)

        apex_adapt.use_profile(None)
        monkeypatch.setattr(_runtime, "load_backend", load)
        profile_keys(strict=True)

    return use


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
