"""Which of a module's parameters FSDP2 keeps whole because they have no dimensions."""

import weakref
from typing import Any

# By name, since loading may replace the parameters.
kept_whole: "weakref.WeakKeyDictionary[Any, list[str]]" = weakref.WeakKeyDictionary()
