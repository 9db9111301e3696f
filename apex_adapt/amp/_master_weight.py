"""Where stored pickles look for `MasterWeight`."""

from ..gradients._master_weight import MasterWeight as MasterWeight
