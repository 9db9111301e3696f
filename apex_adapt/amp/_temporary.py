"""Temporary masters: the fp32 entries of a state dict, for 16-bit tensors that have no master.

A write to such an entry must reach the weight as a write to any other entry does. No optimizer
knows of these masters, and a forward pass frees those that are of no further use.
"""

from __future__ import annotations

from typing import Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..gradients._masters import Link, before_forward, link_of

temporaries = WeakIdKeyDictionary()
"""The link of each temporary master, by its weight."""


def any_link_of(weight: Tensor) -> Link | None:
    return link_of(weight) or (temporaries.get(weight) if temporaries else None)


def any_links_of(weights: Iterable[Tensor]) -> list[Link]:
    return list(dict.fromkeys(filter(None, map(any_link_of, weights))))


def make_temporary(weight: Tensor) -> Link:
    link = temporaries[weight] = Link(weight, listed=False)
    return link


def make_lasting(weight: Tensor) -> Link:
    """Gives a weight its master, which is its temporary one if it has that."""
    link: Link | None = temporaries.pop(weight, None)
    if link is None:
        return Link(weight)
    link.enlist()
    return link


def publish_and_free(weights: Iterable[Tensor]) -> None:
    """Comes before a forward pass.

    A master stays while a state dict shows it. It also stays while it is written to and its weight
    is not, as in an average, since its low bits then matter.
    """
    found = [(weight, temporaries[weight]) for weight in weights if weight in temporaries]
    before_forward([link for _, link in found])
    for weight, link in found:
        holds_more = link.master._version > 0 and weight._version == link.weight_version
        if not (holds_more or link.has_entries()):
            del temporaries[weight]
