"""The PyTorch backend as a platform. Importing this imports PyTorch."""

import logging
from pathlib import Path

from forecheck import checks
from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.costs import CostModel, Slowdown
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.runner import ModelRunner
from forecheck.backends.torch import devices
from forecheck.backends.torch.blueprint import Blueprint
from forecheck.backends.torch.self_check import checked_backend
from forecheck.backends.torch.weights import load_model
from forecheck.engine.loading.platform import Platform
from forecheck.engine.loading.warm_up import warm_up
from forecheck.models.checkpoint import Checkpoint
from forecheck.models.layers import LayerGroup
from forecheck.sampling.device.sampler import DeviceSampler
from forecheck.sampling.host import HostSampler

_log = logging.getLogger("forecheck")


class TorchPlatform(Platform):
    def __init__(
        self, target: Checkpoint, weights: str | None, device: str | None, threads: int, context: int | None
    ) -> None:
        self._device, self._threads, self._context = devices.find_device(device), threads, context
        self._blueprints: dict[Path, Blueprint] = {}
        self.backend, self.device, self.kernel_path = "torch", str(self._device), None
        if weights is None:
            weights = devices.default_weights(self._device, self.shape_of(target).config.dtype)
        self.weights = checks.choice("On the PyTorch backend, weights", weights, devices.DTYPES)
        is_gpu = self._device.type != "cpu"
        # On the CPU there is nothing to wait for, and NumPy can skip the rows that are never reached.
        self.sampler = DeviceSampler if is_gpu else HostSampler
        self.supports_batching = self.supports_page_sharing = False
        self.savings = ["bf16 weights"] * (weights == "f32") + ["the device cpu"] * is_gpu
        self._pace = Slowdown()

    def shape_of(self, checkpoint: Checkpoint) -> Blueprint:
        if checkpoint.path not in self._blueprints:
            self._blueprints[checkpoint.path] = Blueprint(checkpoint, self._context)
        return self._blueprints[checkpoint.path]

    def draft_weights(self, draft: Checkpoint) -> str:
        return self.weights

    def available_memory(self) -> int:
        return devices.available_memory(self._device)

    def weight_bytes(self, checkpoint: Checkpoint, weights: str) -> int:
        return self.shape_of(checkpoint).parameters * devices.DTYPES[weights].itemsize

    def cache_spec(self, checkpoint: Checkpoint) -> CacheSpec:
        return CacheSpec([LayerGroup(self.shape_of(checkpoint).cached_values * devices.DTYPES[self.weights].itemsize)])

    def load(self, checkpoint: Checkpoint, weights: str) -> ModelRunner:
        blueprint = self.shape_of(checkpoint)
        model = load_model(checkpoint, blueprint, devices.DTYPES[weights], self._device)
        backend = checked_backend(blueprint, model, self._threads)
        if not backend.supports_trees:
            _log.info("%s cannot read a tree in one pass, so it gets chains.", checkpoint.name)
        rows = devices.prefill_rows(self._device, model.dtype, model.config._attn_implementation == "sdpa")
        spec, row_bytes = (
            CacheSpec(self.cache_spec(checkpoint).groups, rows),
            blueprint.active_parameters * model.dtype.itemsize,
        )
        kv_cache = KVCacheManager(backend, spec, checkpoint.end_tokens)
        runner = ModelRunner(backend, kv_cache, CostModel(spec, row_bytes, self._pace), backend.supports_trees)
        if self._device.type != "cpu":
            warm_up(runner, self.sampler, min(blueprint.context, self._context or blueprint.context))
        return runner
