"""The evaluation-mode forward pass, on batches and on whole images in each inference mode."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.config.inference import Inference
from harness.data.batch import Inputs, derive_inputs, needs_jpeg_data, stack_jpeg_inputs
from harness.data.cache import CachedSample
from harness.data.image_io import Rgb
from harness.data.loader import BatchLoader
from harness.data.native import NativeImage, read_native_image
from harness.data.subset import Subset
from harness.detector import Detector, DetectorOutput, list_forward_inputs, list_loss_inputs, to_loss_terms
from harness.errors import HarnessError
from harness.inference.counting import ScoredMap
from harness.inference.memory import is_out_of_memory, limit_to_available_memory, release_free_memory
from harness.inference.precision import enforce_float32
from harness.inference.tiling import TiledImage
from harness.nn.timm_weights import format_error_summary
from harness.utils.concurrency import map_in_threads

_READER_THREADS = 2  # bounds the number of decoded images in memory
_DEFAULT_BATCH_PIXELS, _MAX_DEFAULT_BATCH_SIZE = 2**20, 16

Window = tuple[TiledImage, int]


def get_default_batch_size(image_size: int) -> int:
    """Return a batch size for a detector that has no training configuration to take one from."""
    return min(max(_DEFAULT_BATCH_PIXELS // image_size**2, 1), _MAX_DEFAULT_BATCH_SIZE)


@dataclass(frozen=True)
class Predictor:
    """Runs `detector`, which is already on `device`, in evaluation mode and in IEEE float32."""

    detector: Detector
    device: torch.device

    @property
    def input_names(self) -> tuple[str, ...]:
        return list_forward_inputs(type(self.detector))

    @property
    def needs_jpeg(self) -> bool:
        return needs_jpeg_data(self.input_names)

    @enforce_float32()
    def run_forward(self, images: Tensor, inputs: Inputs | None = None) -> Any:
        """Return the unvalidated output of `forward`, in the caller's gradient mode."""
        return self.detector.eval()(images, **(inputs or derive_inputs(images, self.input_names)))

    @torch.no_grad()
    def predict_batch(
        self, images: Tensor, description: str = "images", inputs: Inputs | None = None
    ) -> DetectorOutput:
        """Map RGB in [0, 1], (N, 3, H, W), to validated float32 logits. Errors quote `description`."""

        def validate_logits(logits: object, expected_shape: tuple[int, ...], name: str) -> Tensor:
            if isinstance(logits, Tensor) and logits.shape == expected_shape:
                return logits.float()
            actual = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise HarnessError(
                f"forward() returned {actual}{name} for {description}; expected shape {expected_shape}"
            )

        output = self.run_forward(images, inputs)
        mask_logits = validate_logits(get_mask_logits(output), (len(images), 1, *images.shape[2:]), "")
        if not isinstance(output, DetectorOutput) or output.image_logits is None:
            return DetectorOutput(mask_logits)
        image_logits = validate_logits(output.image_logits, (len(images),), " as image_logits")
        if image_logits.isnan().any():
            raise HarnessError(f"forward() returned NaN as image_logits for {description}")
        return DetectorOutput(mask_logits, image_logits)

    def predict_logits(self, images: Tensor, description: str = "images") -> Tensor:
        """Return the mask logits of `predict_batch`, (N, 1, H, W)."""
        return self.predict_batch(images, description).mask_logits

    @enforce_float32()  # outermost, because `cudnn.flags` raises if the caller's settings are inconsistent
    def predict_image(self, image: Rgb) -> Tensor:
        """Map one resized uint8 image, (H, W, 3), to logits, (H, W), without cuDNN's autotuning."""
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            return self.predict_logits(self.convert_pixels(image[None].copy()))[0, 0]

    def convert_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        """Convert `pixels`, (N, H, W, 3), to the input of `forward`."""
        layout = torch.channels_last if self.device.type == "cuda" else torch.contiguous_format
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)
        return images.to(torch.float32, memory_format=layout).div_(255)

    def predict_subset(self, subset: Subset, inference: Inference, batch_size: int) -> Iterator[ScoredMap]:
        """Yield the output for each sample of `subset`, in order."""

        def read_sample(cached: CachedSample) -> tuple[str, NativeImage]:
            return cached.sample.image.name, read_native_image(cached, with_jpeg=self.needs_jpeg)

        if inference == Inference(subset.image_size):
            yield from self.predict_maps(BatchLoader(subset, batch_size, self.device))
            return
        with closing(map_in_threads(read_sample, subset, _READER_THREADS)) as images:
            yield from self.predict_images(images, inference, batch_size)

    def predict_maps(self, batches: BatchLoader) -> Iterator[ScoredMap]:
        """Yield the output for each resized image of `batches`, in order."""
        for index, batch in enumerate(batches.iterate_in_order()):
            filename = batches.subset.samples[index * batches.batch_size].sample.image.name
            yield from _to_scored_maps(self.predict_batch(batch.images, f"the batch of {filename}"))

    def predict_images(
        self, images: Iterable[tuple[str, NativeImage]], inference: Inference, batch_size: int
    ) -> Iterator[ScoredMap]:
        """Yield the output for each of the named `images`, in order. A batch may span several images.

        A map has the size of its image after any resampling by `inference`, and never includes padding.
        """
        tiled_images = (TiledImage(*named, inference, with_jpeg=self.needs_jpeg) for named in images)
        windows = ((image, index) for image in tiled_images for index in range(len(image.windows)))
        is_native = inference.mode == "native"
        for batch in batched(windows, 1 if is_native else batch_size):
            outputs = self._predict_whole_image(batch[0][0]) if is_native else self._predict_windows(batch)
            for (image, index), output in zip(batch, outputs, strict=True):
                image.add_output(index, output)
                if index == len(image.windows) - 1:
                    yield image.get_result()

    def _predict_windows(self, windows: Sequence[Window]) -> list[ScoredMap]:
        first_image = windows[0][0]
        pixels = np.zeros((len(windows), *first_image.window_shape, 3), np.uint8)
        for (image, index), target in zip(windows, pixels, strict=True):
            image.copy_window(index, target)
        inputs = {}
        if self.needs_jpeg:
            rows = [image.crop_jpeg_data(index) for image, index in windows]
            inputs = stack_jpeg_inputs(rows, self.input_names, self.device)
        description = first_image.name if len(windows) == 1 else f"the batch of {first_image.name}"
        return _to_scored_maps(self.predict_batch(self.convert_pixels(pixels), description, inputs))

    @enforce_float32()
    def _predict_whole_image(self, image: TiledImage) -> list[ScoredMap]:
        try:
            with ExitStack() as stack:
                # Autotuning would run again for each new image size.
                stack.enter_context(
                    torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False)
                )
                if self.device.type == "cpu":
                    release_free_memory()
                    stack.enter_context(limit_to_available_memory())
                return self._predict_windows([(image, 0)])
        except (RuntimeError, MemoryError, AssertionError, ValueError) as error:
            height, width = image.window_shape
            cause = f"makes the detector fail ({format_error_summary(error)})"
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # the frames reference the tensors
                cause = f"does not fit in the memory of {self.device}"
            raise HarnessError(
                f"{image.name} ({width}×{height}) {cause} at native resolution; use the inference mode 'tile'"
            ) from error


def _to_scored_maps(output: DetectorOutput) -> list[ScoredMap]:
    maps = output.mask_logits[:, 0].sigmoid().cpu().numpy()
    scores = [None] * len(maps) if output.image_logits is None else output.image_logits.sigmoid().tolist()
    return list(map(ScoredMap, maps, scores))


def get_mask_logits(output: Any) -> Any:
    return output.mask_logits if isinstance(output, DetectorOutput) else output


def compute_loss(detector: Detector, images: Tensor, masks: Tensor) -> Tensor:
    """Return the total loss in the detector's current mode, for images without padding or a JPEG stream."""
    inputs = derive_inputs(images, list_loss_inputs(type(detector)))
    return to_loss_terms(detector.loss(images, masks, **inputs))[0]
