"""What the optimizers' arguments mean, written once for the docstrings of all the classes."""

from __future__ import annotations

import inspect
import re
import textwrap

_MEANINGS = {
    "params": "parameters, or groups of them.",
    "lr": "the learning rate.",
    "betas": "the decays of the averages of the gradient and of its square.",
    "eps": "is added to the denominator.",
    "weight_decay": "the strength of the weight decay.",
    "bias_correction": "make up for the averages' start at zero.",
    "adam_w_mode": "decay the weights directly, and not through the gradient.",
    "amsgrad": "divide by the largest second moment so far. Classes from NVIDIA's apex refuse it.",
    "grad_averaging": "multiply the gradient by 1 - beta1 as it enters its average.",
    "momentum": "the decay of the momentum buffer; 0 for none.",
    "dampening": "the share of the gradient that is kept out of the momentum buffer.",
    "nesterov": "look one step of momentum ahead.",
    "alpha": "the decay of the average of the squared gradient.",
    "rho": "the decay of the averages of the squared gradient and the squared update.",
    "centered": "divide by the gradient's standard deviation, and not its root mean square.",
    "lr_in_momentum": "put the rate into the momentum buffer, as TensorFlow does.",
    "b1": "the decay of the average of the gradient.",
    "b2": "the decay of the average of its square.",
    "e": "is added to the denominator.",
    "schedule": '"warmup_linear", "warmup_constant", "warmup_cosine" or "warmup_poly".',
    "max_grad_norm": "each step clips the norm of all gradients to this. None or 0 is off.",
    "use_nvlamb": "apply the trust ratio to groups without weight decay too.",
    "adam": "leave the trust ratio out.",
    "init_zero": "start the running norm at 0, and not at the first gradient's.",
    "step": "the count of steps to start from.",
    "maximize": "follow the gradient up rather than down.",
    "foreach": "accepted for torch's sake. There is one implementation, so any value will do.",
    "fused": "the same as `foreach`.",
    "differentiable": "refused if true.",
    "set_grad_none": "whether `zero_grad()` by default drops the gradients or zeroes them.",
    "capturable": "keep each `lr` in a tensor on the device, for a step in a CUDA graph.",
    "master_weights": "keep an fp32 master of each 16-bit parameter, where amp has made none.",
    "offload": "keep the gradients, masters and moments on the host, and update them there.",
    "storage": '"fp32", "16bit", "8bit" or a `Storage`: the bits of the masters and the moments.',
}


def with_arguments(kind: type) -> str:
    """The class's docstring, with an entry for each common argument that it has none for."""
    text = inspect.getdoc(kind) or ""
    if vars(kind).get("__doc__") is None:
        text = text.partition("\n\nArgs:")[0]
    listed = re.findall(r"^    (\w+): ", text, re.MULTILINE)
    names = inspect.signature(vars(kind).get("__init__", kind)).parameters
    entries = [f"{x}: {_MEANINGS[x]}" for x in names if x in _MEANINGS and x not in listed]
    heading = "\n" if "\nArgs:" in text else "\n\nArgs:\n"
    return text + heading + textwrap.indent("\n".join(entries), "    ") if entries else text
