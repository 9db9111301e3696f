"""apex's interface to pruning: class methods over one `Pruner` for the whole process."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import ClassVar, Collection, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from ._channels import Untraceable
from ._pruner import WEIGHT_NAMES, Pattern, Pruner


class ASP:
    """Automatic sparsity, as apex has it. New code can use `Pruner`, which is not global."""

    _pruner: ClassVar[Pruner | None] = None
    _permutes: ClassVar[bool] = True
    _permutation_file: ClassVar[Path | None] = None

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: Pattern = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Collection[type] = tuple(WEIGHT_NAMES),
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Sequence[str]] | None = None,
        allow_permutation: bool = True,
    ) -> None:
        """Gives `model` its masks, all ones. Another model replaces it as the one that ASP prunes.

        `whitelist` has the types of module to prune, and `custom_layer_dict` adds others, each with
        the names of its parameters. With a `verbosity` above 0, weights that stay dense for their
        shape are warned of. `Pruner` explains the rest.
        """
        weight_names = dict(custom_layer_dict or {})
        for kind in set(whitelist) - set(weight_names):
            bases = [base for base in WEIGHT_NAMES if issubclass(kind, base)]
            if not bases:
                raise ValueError(f"name the parameters of {kind.__name__} in custom_layer_dict")
            weight_names[kind] = WEIGHT_NAMES[bases[0]]
        cls._pruner = Pruner(
            model,
            mask_calculator,
            weight_names=weight_names,
            include=allowed_layer_names,
            exclude=disallowed_layer_names,
            restorable=allow_recompute_mask,
        )
        cls._permutes = allow_permutation
        if verbosity > 0 and cls._pruner.skipped:
            warnings.warn(
                f"{', '.join(cls._pruner.skipped)} will stay dense: 2:4 sparsity needs a multiple "
                "of 8 output channels and of 16 input channels",
                stacklevel=2,
            )

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Optimizer) -> None:
        """Makes training keep the masks. See `Pruner.attach`."""
        cls._current().attach(optimizer)

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Prunes. If the model cannot be traced for a permutation, it warns and prunes without."""
        try:
            orders = cls._current().prune(cls._permutes)
        except ValueError as error:
            if not isinstance(error.__cause__, Untraceable):
                raise
            warnings.warn(f"{error}. Pass allow_permutation=False to not try.", stacklevel=2)
            orders = cls._current().prune()
        if cls._permutation_file:
            cls._permutation_file.write_text(json.dumps(orders))

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Makes the model dense again. It needs `allow_recompute_mask`."""
        cls._current().restore()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        """Whether the masks drop any weight."""
        return cls._pruner is not None and cls._pruner.is_pruned()

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Optimizer) -> None:
        """All three steps, for linear layers, 2-D convolutions and attention."""
        whitelist = nn.Linear, nn.Conv2d, nn.MultiheadAttention
        cls.init_model_for_pruning(model, verbosity=2, whitelist=whitelist)
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def already_init_asp_model(cls) -> bool:
        """Whether `init_model_for_pruning` has been called."""
        return cls._pruner is not None

    @classmethod
    def set_permutation_saving_params(
        cls,
        allow_permutation: bool = True,
        save_permutation_graph: bool = False,
        permutation_output_dir: str = ".",
    ) -> None:
        """With `save_permutation_graph`, pruning writes its orders to permutations.json there."""
        if save_permutation_graph:
            Path(permutation_output_dir).mkdir(parents=True, exist_ok=True)
        file = Path(permutation_output_dir, "permutations.json")
        cls._permutes = allow_permutation
        cls._permutation_file = file if save_permutation_graph else None

    @classmethod
    def _current(cls) -> Pruner:
        if cls._pruner is None:
            raise RuntimeError("ASP has no model yet. Call ASP.init_model_for_pruning first.")
        return cls._pruner
