"""Conversion of layers and models from other libraries."""

from peerage.interop.haiku import from_haiku
from peerage.interop.peer_pytorch import from_peer_pytorch

__all__ = ["from_haiku", "from_peer_pytorch"]
