"""Inpainters: classical, deep and external."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from harness.data.image_io import InvalidFileError, Rgb, read_image, resize_image
from harness.data.masks import Mask
from harness.data.sample import DataError, FileIssue
from harness.data.sources.matching import list_image_files
from harness.errors import HarnessError, MissingDataError, explain_http_error
from harness.utils.filesystem import get_cached_digests
from harness.utils.hashing import hash_file

InpaintFunction = Callable[[Rgb, Mask], Rgb]  # (erased image, hole) -> image; may change any pixel

HOLE_VALUE = 128  # a real fill can be all black or all white, but is rarely uniform mid-grey
_GMIC_LOOKUP = "32,1,1"  # G'MIC's search window, its factor and its step
OnnxModel = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]  # image and mask to image, each (H, W, C)
LAMA_SIZE = 512
_EXPORT_ID_PATTERN = re.compile(r"\d{6,}-[0-9a-f]{16}")
_LOSSY_SUFFIXES = (".avif", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg")
_EXPORT_HINT = "Run 'harness data make --export-holes' with these settings, and save the filled images there"


def erase_hole(photo: Rgb, hole: Mask) -> Rgb:
    return np.where(hole[..., None], np.uint8(HOLE_VALUE), photo)


def matches_outside_hole(filled: Rgb, photo: Rgb, hole: Mask) -> bool:
    """Return whether `filled` matches `photo` outside `hole`, within an autoencoder's error."""
    return bool(cv2.absdiff(filled, photo)[~hole].mean() < 40)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingDataError(
            f"this inpainter needs the extra [{extra}] ({error}); run: pip install {module}"
        ) from error


def load_exemplar_inpainter() -> InpaintFunction:
    import_extra("gmic", "exemplar")
    return _inpaint_exemplar


def _inpaint_exemplar(image: Rgb, hole: Mask) -> Rgb:
    """G'MIC's patch-based `inpaint` without blending: it copies known patches, best match first."""
    gmic = import_module("gmic")
    pixels = np.where(hole[..., None], np.float32(-1), image).swapaxes(0, 1)[:, :, None]  # x, y, z, channel
    # G'MIC stops silently if it finds no patch, so retry the remaining pixels with smaller patches.
    for patch in range(int(np.clip(len(image) // 16 * 2 + 1, 5, 9)), 1, -2):
        layers = [
            gmic.Image(np.ascontiguousarray(array, np.float32)) for array in (pixels, pixels[..., :1] < 0)
        ]
        command = f"inpaint[0] [1],{patch},{_GMIC_LOOKUP},0"
        pixels = _get_gmic_interpreter().run(command, gmic.ImageList(layers))[0].to_numpy()
        if pixels.min() >= 0:
            return np.asarray(pixels[:, :, 0].swapaxes(0, 1), np.uint8)
    raise HarnessError("the exemplar inpainter found no patch to fill a hole with; lower 'areas'")


@cache
def _get_gmic_interpreter() -> Any:
    return import_module("gmic").Gmic()


def _inpaint_lama(model: OnnxModel, image: Rgb, hole: Mask) -> Rgb:
    """Mirror-pad images below `LAMA_SIZE`, which avoids resampling artifacts; downscale larger ones."""
    size = len(image)
    if size > LAMA_SIZE:
        coverage = cv2.resize(hole.astype(np.float32), (LAMA_SIZE, LAMA_SIZE), interpolation=cv2.INTER_AREA)
        filled = _inpaint_lama(model, resize_image(image, LAMA_SIZE), _dilate_mask(coverage > 0, 1))
        return resize_image(filled, size)
    margins = [(0, LAMA_SIZE - size), (0, LAMA_SIZE - size), (0, 0)]
    pixels, mask = (
        np.pad(array.astype(np.float32), margins, "symmetric") for array in (image, hole[..., None])
    )
    return _validate_output(model(pixels / 255, mask)[:size, :size], image, hole)


def _inpaint_mi_gan(model: OnnxModel, image: Rgb, hole: Mask) -> Rgb:
    """Dilate the hole by three pixels, because the model blends its input into that border."""
    dilated = _dilate_mask(hole, 3)
    return _validate_output(model(image, np.where(dilated, 0, 255).astype(np.uint8)[..., None]), image, hole)


def _dilate_mask(hole: Mask, pixels: int) -> Mask:
    return cv2.dilate(hole.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=pixels) > 0


def _validate_output(output: NDArray[Any], image: Rgb, hole: Mask) -> Rgb:
    if output.shape != image.shape or not np.isfinite(output).all():
        raise ValueError("its output is not an image of the input's size")
    filled = np.ascontiguousarray(np.rint(output.astype(np.float32)).clip(0, 255), np.uint8)
    if not matches_outside_hole(filled, image, hole):
        raise ValueError("its output is not the photo, on a scale of 0 to 255, outside the hole")
    return filled


@dataclass(frozen=True)
class OnnxInpainter:
    title: str
    fill: Callable[[OnnxModel, Rgb, Mask], Rgb]
    repository: str
    file: str
    revision: str
    digest: str

    def get_weights_digest(self, weights: str | None, root: Path) -> str:
        """Return the SHA-256 of the file `weights`, or the pinned digest if it is None."""
        if weights is None:
            return self.digest
        path = self._resolve_local_path(weights)
        return get_cached_digests([path], root)[path]

    def resolve_weights_file(self, weights: str | None) -> Path:
        if weights:
            return self._resolve_local_path(weights)
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(self.repository, self.file, revision=self.revision))
        except Exception as error:  # the hub's errors share no base with its HTTP client's
            cause = explain_http_error(error) or str(error.__cause__ or error).partition("\n")[0]
            raise MissingDataError(
                f"{self.title}'s weights could not be downloaded ({cause.rstrip('.')}). "
                f"Get them from {self._url}, and name the file under 'weights'"
            ) from error
        if hash_file(path) != self.digest:
            raise HarnessError(f"{path.resolve()} does not have the SHA-256 {self.digest}; delete it")
        return path

    def load_session(self, weights: str | None) -> InpaintFunction:
        onnxruntime = import_extra("onnxruntime", "deep-inpainters")
        path = self.resolve_weights_file(weights)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # results must not depend on the thread count
        options.log_severity_level = 4
        try:
            session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common base class
            raise self._create_model_error(path, error) from error

        def fill_hole(image: Rgb, hole: Mask) -> Rgb:
            try:
                return self.fill(partial(_run_session, session), image, hole)
            except Exception as error:
                raise self._create_model_error(path, error) from error

        return fill_hole

    @property
    def _url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{self.file}"

    def _resolve_local_path(self, weights: str) -> Path:
        if not (path := Path(weights).expanduser()).is_file():
            raise MissingDataError(f"{self.title}'s weights are not at {path}. Put {self._url} there")
        return path

    def _create_model_error(self, path: Path, error: Exception) -> HarnessError:
        return HarnessError(f"{path} does not work as {self.title}: {error}. Use a graph like {self._url}")


def _run_session(session: Any, image: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
    inputs = {"image": image, "mask": mask}
    batch = {name: np.ascontiguousarray(array.transpose(2, 0, 1)[None]) for name, array in inputs.items()}
    return np.asarray(session.run(None, batch)[0][0]).transpose(1, 2, 0)


ONNX_INPAINTERS = {
    "lama": OnnxInpainter(
        "LaMa",
        _inpaint_lama,
        "opencv/inpainting_lama",
        "inpainting_lama_2025jan.onnx",
        "aee6d22f0a13e5e35af1c9a1c3afd62841fc6f3f",
        "7df918ac3921d3daf0aae1d219776cf0dc4e4935f035af81841b40adcf74fdf2",
    ),
    "mi-gan": OnnxInpainter(
        "MI-GAN",
        _inpaint_mi_gan,
        "andraniksargsyan/migan",
        "migan_pipeline_v2.onnx",
        "406830d0fa60666da0071c342ad2fbc8f30c5c64",
        "6f1f3530a1a2324b19752018ce756088b07973cda8d7d890034ace5c8a48c40b",
    ),
}


def list_filled_images(directory: str) -> list[Path]:
    path = Path(directory).expanduser()
    if not (paths := list(list_image_files(path)) if path.is_dir() else []):
        raise MissingDataError(f"{path} contains no filled images. {_EXPORT_HINT}")
    return paths


def match_filled_images(export_ids: list[str], files: list[Path], directory: str) -> dict[str, Path]:
    """Map every export ID to its file. External tools may add a prefix or suffix to the filename."""
    paths_by_id = defaultdict(list)
    for path in files:
        if match := _EXPORT_ID_PATTERN.search(path.stem):
            paths_by_id[match[0][-23:]].append(path)
    matches = {export_id: paths_by_id[export_id[-23:]] for export_id in export_ids}
    if not any(matches.values()):
        raise MissingDataError(
            f"no image in {directory} was filled for these photos, seed, size and holes. {_EXPORT_HINT}"
        )
    issues = []
    for export_id, paths in matches.items():
        if not paths:
            issues.append(FileIssue(str(Path(directory, f"{export_id}.png")), "is missing; fill it"))
        elif len(paths) > 1:
            issues.append(FileIssue(str(paths[0]), f"is for the same hole as {paths[1]}; keep one"))
        elif paths[0].suffix.lower() in _LOSSY_SUFFIXES:
            issues.append(FileIssue(str(paths[0]), "is lossy, which would reveal the hole; use PNG"))
    if issues:
        raise DataError(issues)
    return {export_id: paths[0] for export_id, paths in matches.items()}


def read_filled_image(path: Path, image: Rgb, hole: Mask) -> Rgb:
    filled = read_image(path)
    if filled.shape != image.shape:
        height, width = filled.shape[:2]
        raise InvalidFileError(
            path, f"is {width}×{height}; it should be {len(image)}×{len(image)}, as exported"
        )
    if (filled[hole] == HOLE_VALUE).all():
        raise InvalidFileError(
            path, "still has its blank hole; the masks are white where the tool should fill"
        )
    if not matches_outside_hole(filled, image, hole):
        raise InvalidFileError(path, "does not show the exported photo outside the hole")
    return filled
