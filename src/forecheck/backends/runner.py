"""A loaded model, as the decode loop and a proposer use it."""

import threading
from typing import NamedTuple

from forecheck.backends.costs import CostModel
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.protocol import Backend


class ModelRunner(NamedTuple):
    backend: Backend
    kv_cache: KVCacheManager
    costs: CostModel
    supports_trees: bool  # whether one pass can verify several branches of a draft
    is_loaded: threading.Event | None = None  # for a model that loads in the background, and cannot run until it is set
