"""Gives one of our objects apex's private names, and leaves its class as it is."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

_Viewed = TypeVar("_Viewed")
_Self = TypeVar("_Self", bound="View[Any]")


class View(Generic[_Viewed]):
    """Reads and writes the viewed object's attributes, except those that a subclass defines."""

    _viewed: _Viewed

    def __init__(self, viewed: _Viewed) -> None:
        vars(self)["_viewed"] = viewed

    @classmethod
    def of(cls: type[_Self], viewed: Any) -> _Self:
        """A view of an existing object, for a subclass whose constructor makes a new one."""
        view = cls.__new__(cls)
        View.__init__(view, viewed)
        return view

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_viewed"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._viewed, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and other._viewed is self._viewed

    def __hash__(self) -> int:
        return id(self._viewed)
