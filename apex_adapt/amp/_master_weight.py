"""Where stored pickles look for `MasterWeight`."""

from ..weights._master_weight import MasterWeight as MasterWeight
