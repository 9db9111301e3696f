"""Adds apex's private names to our classes, so that only code that imports `apex` has them."""

from __future__ import annotations


def extends_its_base(extension: type) -> None:
    """A class decorator: the members go to the base class, and the class itself is dropped.

    It only adds. Replacing a member would change the class for code that never imports `apex`.
    """
    (base,) = extension.__bases__
    for name, member in vars(extension).items():
        if not name.startswith("__"):
            assert not hasattr(base, name), f"{base.__name__}.{name} exists: use a View"
            setattr(base, name, member)
