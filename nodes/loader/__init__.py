"""A stand-in for PyTorch's DataLoader."""

from .loader import Loader
from .workers import get_worker_info

__all__ = ["Loader", "get_worker_info"]
