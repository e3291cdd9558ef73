"""`cached_property` as it is from Python 3.12 on, with no lock.

The older one has a lock for all instances of a class. One slow value then stalls every other
request, and a Ctrl-C can leave the lock held for good.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Threads that race may each compute the value, and all get the first."""

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
