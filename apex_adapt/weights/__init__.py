"""What amp makes of a parameter: its one gradient, and its one master."""

from ._weight import Weight

__all__ = ["Weight"]
