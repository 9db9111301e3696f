"""A language model's head and its cross entropy, as one `linear_cross_entropy`.

The model's own `forward` runs. While it does, the head answers with `DeferredLogits`, which the
model's own loss function then passes to `cross_entropy`.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor, nn

from ...amp._nested import map_leaves
from ...amp._precise import is_precise
from ._logits import DeferredLogits, Projection, warn_of_logits
from ._swap import Fused, Swap, is_ordinary
from ._trial import Unproven, argument_names

_LABEL_NAMES = ("labels", "targets")


class Head(Fused):
    _part = "head"
    _facts = ("_defers",)
    _defers = False

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A deferred call runs later, hooks and all, so FSDP has the weight gathered for it."""
        if self._defers and len(args) == 1 and not kwargs:
            hidden = args[0].to(self.weight.dtype) if is_precise(args[0]) else args[0]
            if is_ordinary(hidden):
                return DeferredLogits(Projection(self, hidden), hidden)
        if self._defers:
            warn_of_logits("the head was not called on one plain tensor")
        return self._call_now(*args, **kwargs)

    def _call_now(self, *args: Any, **kwargs: Any) -> Any:
        original: Any = super()
        return original.__call__(*args, **kwargs)

    def _fused_forward(self: Any, input: Tensor, loss: Callable[..., Tensor] | None = None) -> Any:
        if loss is None:
            return self._own_forward(input)
        return loss(input, self.weight, bias=self.bias)


class LanguageModel(Fused):
    _part = "loss"
    _facts = ("_head_name", "_labels_name", "_labels_position")
    _head_name: str
    _labels_name: str
    _labels_position: int

    def _fused_forward(
        self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any
    ) -> Any:
        position = self._labels_position
        labels = args[position] if position < len(args) else kwargs.get(self._labels_name)
        if labels is None and skip_logits:
            raise ValueError(f"skip_logits=True needs {self._labels_name}, or nothing is computed")
        if labels is None or not (self.training if skip_logits is None else skip_logits):
            return self._own_forward(*args, **kwargs)
        path = _path_to(self, self._head_name)
        if obstacle := _obstacle(path):
            warn_of_logits(f"{self._head_name} {obstacle}")
            return self._own_forward(*args, **kwargs)
        path[-1]._defers = True
        try:
            output = self._own_forward(*args, **kwargs)
        finally:
            path[-1]._defers = False
        return map_leaves(_resolved, output)


def _resolved(leaf: Any) -> Any:
    return leaf.as_output() if isinstance(leaf, DeferredLogits) else leaf


def _path_to(module: nn.Module, name: str) -> list[Any]:
    path = []
    for part in name.split("."):
        module = getattr(module, part)
        path.append(module)
    return path


def _obstacle(path: list[Any]) -> str | None:
    """Why the head's call cannot be deferred, as the model is now."""
    *parents, head = path
    if not isinstance(head, Head):
        return "was replaced or wrapped after fuse_layers; if it is an nn.Linear, fuse it again"
    hooks = [*head._forward_hooks.values(), *head._backward_hooks.values()]  # type: ignore[attr-defined]
    hooks += head._backward_pre_hooks.values()  # type: ignore[attr-defined]
    if not all(map(_is_fsdps, hooks)):
        return "has a hook, which expects them"
    if any(parent._forward_hooks for parent in parents):
        return "is inside a module that is sharded or has a hook"
    return None


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.") and (
        "fsdp" in hook.__module__
    )


def name_of_head(module: Any) -> str | None:
    """The name of the submodule that makes logits, if `module` also takes their labels."""
    if hasattr(type(module), "get_output_embeddings"):
        head = module.get_output_embeddings()
    else:
        head = module._modules.get("lm_head")
    if head is None or not set(argument_names(module)) & set(_LABEL_NAMES):
        return None
    return next((name for name, child in module.named_modules() if child is head), None)


def find_loss(module: nn.Module) -> list[Swap]:
    name = name_of_head(module)
    if name is None:
        return []
    head = module.get_submodule(name)
    if not isinstance(head, Head) and type(head).forward is not nn.Linear.forward:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unproven(f"has a head that is a {kind}, and may do more than an nn.Linear")
    arguments = argument_names(module)
    labels = next(argument for argument in arguments if argument in _LABEL_NAMES)
    facts = {
        "_head_name": name,
        "_labels_name": labels,
        "_labels_position": arguments.index(labels),
    }
    return [Swap(head, Head, {}), Swap(module, LanguageModel, facts)]
