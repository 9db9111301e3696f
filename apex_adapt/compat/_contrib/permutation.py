"""`sparsity.permutation_lib`, over `sparsity.permute_channels`."""

from __future__ import annotations

from torch import nn

from ...sparsity import permute_channels


class Permutation:
    @staticmethod
    def set_identical_seed(identical_seed: int = 1) -> None:
        """apex needs this for its ranks to agree. Our search gives every rank the same order."""

    @staticmethod
    def permute_model(
        model: nn.Module,
        dump_fx_graph: bool = False,
        save_dumped_fx_graph: str | None = None,
        verbosity: int = 0,
    ) -> bool:
        """Reorders channels so that 2:4 pruning keeps more. The model must be traceable."""
        if dump_fx_graph:
            raise ValueError("there is no graph to dump. Use apex_adapt.sparsity.permute_channels.")
        orders = permute_channels(model)
        if verbosity:
            print(f"Permuted the channels of: {', '.join(orders) or 'nothing'}")
        return True
