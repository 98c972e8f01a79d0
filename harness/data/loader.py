"""Batches as tensors on the training device, from the cache of resized images or at native resolution."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, compress, repeat
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from joblib import cpu_count
from numpy.typing import NDArray
from torch import Tensor

from harness.config.training import TrainingConfig
from harness.config.transforms import AugmentEntry
from harness.data.batch import Batch, derive_inputs, needs_jpeg_data, stack_jpeg_inputs
from harness.data.jpeg import JpegData
from harness.data.lazy_image import FORGED, PADDING
from harness.data.preprocessing import Preprocessor, SampleAugmentation
from harness.data.sampling import count_epoch_samples, draw_epoch_order
from harness.data.subset import Subset
from harness.data.transforms import apply_random_attacks

_FLIPS: dict[str, Callable[[Tensor], Tensor]] = {
    "hflip": lambda batch: batch.flip(3),
    "vflip": lambda batch: batch.flip(2),
    "transpose": lambda batch: batch.transpose(2, 3),
}
_UPLOAD_CHUNK_SIZE = 256
_MAX_RESIDENT_FRACTION = 0.3  # of free GPU memory; the rest is left to the network
_PREFETCH_PER_WORKER = 8  # samples, so that a slow inpainting rarely leaves the other workers idle


class _EpochPlan(NamedTuple):
    """The sample indices of an epoch, and its string entries. `flip_flags` is (len(flips), len(order))."""

    order: NDArray[np.int64]
    flips: list[str]
    flip_flags: NDArray[np.bool_]
    attacks: list[str]
    get_attack_seed: Callable[[int], list[int]]  # by position


class BatchLoader:
    """Yields float32 images (N, 3, H, W) in [0, 1] and masks (N, 1, H, W) of 0 and 1, on `device`.

    With `resident`, the whole `subset` is copied to the device once, as uint8.
    """

    def __init__(
        self,
        subset: Subset,
        batch_size: int,
        device: torch.device,
        *,
        resident: bool = False,
        input_names: Sequence[str] = (),
        samples_per_epoch: int | None = None,
        workers: int | None = None,
    ) -> None:
        self.input_names, self.samples_per_epoch = input_names, samples_per_epoch
        self.epoch_size = count_epoch_samples(subset, samples_per_epoch)
        self.workers = cpu_count() if workers is None else max(workers, 1)
        self.subset, self.batch_size, self.device = subset, batch_size, device
        self.device_cache = self._upload_subset() if resident else None

    def iterate_in_order(self) -> Iterator[Batch]:
        """Yield every sample in order, without augmentation."""
        for start in range(0, len(self.subset), self.batch_size):
            indices = range(len(self.subset))[start : start + self.batch_size]
            if self.device_cache is None:
                yield self._to_float_batch(self._copy_to_device(self.subset.gather_pixels(indices)))
            else:
                yield self._to_float_batch(self.device_cache[start : indices.stop])

    def get_batch_starts(self) -> range:
        """Return the start index of each training batch. A last batch of one is dropped, for BatchNorm."""
        drops_last = self.epoch_size > self.batch_size > 1 and self.epoch_size % self.batch_size == 1
        return range(0, self.epoch_size - drops_last, self.batch_size)

    def iterate_shuffled(
        self, seed: int, epoch: int, augment: Sequence[AugmentEntry], first_step: int = 0
    ) -> Iterator[Batch]:
        """Yield `epoch` from `first_step` on. Order and `augment` draws depend on `seed` and `epoch` only."""
        if not all(isinstance(entry, str) for entry in augment):
            raise ValueError("augment has mapping entries; pass its configuration to create_batch_loader")
        plan = self._plan_epoch(seed, epoch, augment)
        flip_flags, device_order = self._copy_to_device(plan.flip_flags), self._copy_to_device(plan.order)
        with ThreadPoolExecutor(self.workers) as pool:
            for start in self.get_batch_starts()[first_step:]:
                batch_slice = slice(start, start + self.batch_size)
                if self.device_cache is not None and not plan.attacks:
                    pixels = self.device_cache.index_select(0, device_order[batch_slice])
                else:
                    gathered = self.subset.gather_pixels(plan.order[batch_slice].tolist())
                    if plan.attacks:
                        seeds = map(plan.get_attack_seed, range(self.epoch_size)[batch_slice])
                        list(pool.map(_attack_in_place, gathered[:, :3], repeat(plan.attacks), seeds))
                    pixels = self._copy_to_device(gathered)
                for name, flags in zip(plan.flips, flip_flags, strict=True):
                    pixels = _select_flipped(flags[batch_slice], _FLIPS[name](pixels), pixels)
                yield self._to_float_batch(pixels)

    def _plan_epoch(self, seed: int, epoch: int, augment: Sequence[AugmentEntry]) -> _EpochPlan:
        names = [entry for entry in augment if isinstance(entry, str)]
        flips, attacks = (
            [name for name in names if name in _FLIPS],
            [name for name in names if name not in _FLIPS],
        )
        rng = np.random.default_rng([seed, epoch])
        order = draw_epoch_order(self.subset, self.samples_per_epoch, seed, epoch, rng)
        # Attacks are seeded by the sample's index, or by its position if the epoch repeats samples.
        keys = np.arange(len(order)) if np.bincount(order).max(initial=0) > 1 else order
        flip_flags = rng.random((len(flips), len(order))) < 0.5
        return _EpochPlan(
            order, flips, flip_flags, attacks, lambda position: [seed, epoch, 1, keys[position]]
        )

    def _copy_to_device(self, array: NDArray[np.generic]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _upload_subset(self) -> Tensor:
        count, image_size = len(self.subset), self.subset.image_size
        pixels = torch.empty((count, 4, image_size, image_size), dtype=torch.uint8, device=self.device)
        for start in range(0, count, _UPLOAD_CHUNK_SIZE):
            chunk = slice(start, start + _UPLOAD_CHUNK_SIZE)
            pixels[chunk] = self._copy_to_device(self.subset.gather_pixels(range(count)[chunk]))
        return pixels

    def _to_float_batch(self, pixels: Tensor) -> Batch:
        images = self._to_float_images(pixels[:, :3])
        masks = pixels[:, 3:].to(torch.float32, memory_format=torch.contiguous_format)
        return Batch(images, masks, derive_inputs(images, self.input_names))

    def _to_float_images(self, pixels: Tensor) -> Tensor:
        layout = torch.channels_last if self.device.type == "cuda" else torch.contiguous_format
        return pixels.to(torch.float32, memory_format=layout).div_(255)


class NativeBatchLoader(BatchLoader):
    """Reads images at their native resolution. Worker threads augment and preprocess them in advance."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        batch_size: int,
        device: torch.device,
        *,
        input_names: Sequence[str] = (),
        samples_per_epoch: int | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__(
            preprocessor.subset,
            batch_size,
            device,
            input_names=input_names,
            samples_per_epoch=samples_per_epoch,
            workers=workers,
        )
        self.preprocessor = preprocessor

    def iterate_in_order(self) -> Iterator[Batch]:
        """Yield every sample in order, without augmentation. `crop` takes the centre."""
        if self.preprocessor.is_cached:
            return super().iterate_in_order()
        return self._prefetch_batches((index, None) for index in range(len(self.subset)))

    def iterate_shuffled(
        self, seed: int, epoch: int, augment: Sequence[AugmentEntry], first_step: int = 0
    ) -> Iterator[Batch]:
        plan = self._plan_epoch(seed, epoch, augment)
        transforms = [entry for entry in augment if not isinstance(entry, str)]

        def plan_sample(position: int) -> tuple[int, SampleAugmentation]:
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(epoch, position)))
            flips = list(compress(plan.flips, plan.flip_flags[:, position]))
            augmentation = SampleAugmentation(
                transforms, rng, plan.attacks, plan.get_attack_seed(position), flips
            )
            return int(plan.order[position]), augmentation

        positions = range(first_step * self.batch_size, self.get_batch_starts().stop)
        return self._prefetch_batches(map(plan_sample, positions))

    def _prefetch_batches(self, samples: Iterable[tuple[int, SampleAugmentation | None]]) -> Iterator[Batch]:
        """Each task writes one sample directly into the buffers of its batch."""
        size, is_pinned = self.preprocessor.size, self.device.type == "cuda"
        depth = max(2, _PREFETCH_PER_WORKER * self.workers // self.batch_size)
        pending: deque[tuple[Tensor, Tensor, list[Future[JpegData | None]]]] = deque()
        pool = ThreadPoolExecutor(self.workers, "loader")
        try:
            for batch in batched(samples, self.batch_size):
                pixels = torch.empty((len(batch), size, size, 3), dtype=torch.uint8, pin_memory=is_pinned)
                labels = torch.empty((len(batch), size, size), dtype=torch.uint8, pin_memory=is_pinned)
                rows = zip(batch, pixels.numpy(), labels.numpy(), strict=True)
                tasks = [pool.submit(self.preprocessor.write_sample, *sample, *row) for sample, *row in rows]
                pending.append((pixels, labels, tasks))
                if len(pending) > depth:
                    yield self._collect_batch(*pending.popleft())
            while pending:
                yield self._collect_batch(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _collect_batch(self, pixels: Tensor, labels: Tensor, tasks: list[Future[JpegData | None]]) -> Batch:
        jpeg_rows = [row for task in tasks if (row := task.result())]
        pixels, labels = (
            tensor.to(self.device, non_blocking=tensor.is_pinned()) for tensor in (pixels, labels)
        )
        inputs = stack_jpeg_inputs(jpeg_rows, self.input_names, self.device)
        if "valid_masks" in self.input_names:
            inputs["valid_masks"] = (labels[:, None] != PADDING).float()
        masks = (labels[:, None] & FORGED).float()
        pixels = pixels.permute(0, 3, 1, 2)
        if self.device.type == "cpu":  # the same values, but faster than torch for this layout
            return Batch(
                torch.from_numpy(np.divide(pixels.numpy(), np.float32(255), order="C")), masks, inputs
            )
        return Batch(self._to_float_images(pixels), masks, inputs)


def create_batch_loader(
    device: torch.device,
    subset: Subset,
    batch_size: int,
    *,
    config: TrainingConfig | None = None,
    size: int | None = None,
    input_names: Sequence[str] = (),
    workers: int | None = None,
) -> BatchLoader:
    """Create a loader of `size`×`size` batches as `config` specifies, with the inputs in `input_names`.

    Where the cache of resized images applies, it keeps `subset` in GPU memory if it fits. `workers` is the
    number of threads, by default one per core, and does not affect the batches.
    """
    config, size = config or TrainingConfig(), size or subset.image_size
    options: dict[str, Any] = {
        "input_names": input_names,
        "samples_per_epoch": config.samples_per_epoch,
        "workers": workers,
    }
    has_transforms = not all(isinstance(entry, str) for entry in config.augment)
    preprocessor = Preprocessor(
        subset, config.preprocess, size, needs_jpeg_data(input_names), config.antialias
    )
    if has_transforms or not preprocessor.is_cached:
        return NativeBatchLoader(preprocessor, batch_size, device, **options)
    byte_count = len(subset) * 4 * size**2
    fits = device.type == "cuda" and byte_count < _MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]
    return BatchLoader(subset, batch_size, device, resident=fits, **options)


def _select_flipped(flip_flags: Tensor, flipped: Tensor, original: Tensor) -> Tensor:
    """Select per image. On the CPU, `torch.where` is ten times slower on uint8."""
    return (original ^ flipped).mul_(flip_flags.to(torch.uint8)[:, None, None, None]).bitwise_xor_(original)


def _attack_in_place(channels: NDArray[np.uint8], attacks: list[str], seed: list[int]) -> None:
    rng = np.random.default_rng(seed)
    if attacked := apply_random_attacks(lambda: np.asarray(cv2.merge(list(channels))), attacks, rng):
        channels[:] = cv2.split(attacked[0])
