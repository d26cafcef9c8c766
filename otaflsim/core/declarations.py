"""Decides whether a class's declaration about its methods still holds for a subclass."""

from collections.abc import Iterable


def still_holds(kind: type, declaration: str, methods: Iterable[str]) -> bool:
    """Return whether ``declaration`` still describes the ``methods`` of the class ``kind``.

    It does not if a subclass redefines one of the methods without repeating the declaration. The
    caller must then assume the cautious value.
    """
    names = {declaration, *methods}
    last = next(base for base in kind.__mro__ if not vars(base).keys().isdisjoint(names))
    return declaration in vars(last)
