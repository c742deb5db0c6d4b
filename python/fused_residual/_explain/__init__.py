"""Names the line that overwrote a tensor which backward needs, and the cure.

While the program runs, `tracker` and `patches` leave `records` on graph nodes and storages. When backward fails,
`overwrites` finds the damage in the `graph`, and `diagnosis` turns it into a `Finding`. `deep` checks contents.
"""

from .finding import Finding
from .records import storage_of
from .returned import returned_tensors
from .session import explain, find_overwrites

__all__ = ["Finding", "explain", "find_overwrites", "returned_tensors", "storage_of"]
