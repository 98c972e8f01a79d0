"""Import a transform from a user's file in a namespace of its own, and check it on synthetic samples."""

from pathlib import Path

import numpy as np

from harness.config.training import TrainingConfig
from harness.config.transforms import CustomTransformConfig
from harness.data.custom_transforms import apply_custom_transform, import_custom_transform
from harness.data.lazy_image import FORGED
from harness.errors import HarnessError
from harness.inference.namespace import Namespace

_PROBE_SIZES = (256, 2048)  # the second is for a transform that needs a large image
_PROBE_CALL_COUNT = 4


class TransformFile:
    """Like a detector's file, it can import modules from its own directory and the working directory."""

    def __init__(self, config: CustomTransformConfig) -> None:
        self.config, self.namespace = config, Namespace([config.path.parent, Path.cwd()])

    def load_function(self) -> None:
        """Import the function that the loader's threads will call, and log what it uses in `namespace`."""
        self.namespace.log.code_filenames.add(str(self.config.path))
        try:
            self.namespace.run(self._import_and_call)
        finally:
            self.namespace.deactivate()

    def _import_and_call(self) -> None:
        import_custom_transform(self.config)
        self.namespace.collect_modules()
        top_level_names = set(self.namespace.modules)
        self._call_on_synthetic_samples()
        self.namespace.collect_modules()
        # The loader's threads run outside the namespace, where its import directories are not searched.
        for name, roots in self.namespace.list_module_roots().items():
            if name not in top_level_names and str(roots[0]) in self.namespace.import_directories:
                raise HarnessError(
                    f"{self.config.name} imports '{name}' inside a function; import it at the top of the file"
                )

    def _call_on_synthetic_samples(self) -> None:
        errors = []
        for size in _PROBE_SIZES:
            rng = np.random.default_rng(0)
            pixels, labels = rng.integers(0, 256, (size, size, 3), np.uint8), np.zeros((size, size), np.uint8)
            labels[size // 4 : size // 2, size // 4 : size // 2] = FORGED
            try:
                for _ in range(_PROBE_CALL_COUNT):
                    apply_custom_transform(self.config, pixels, labels, rng)
                return
            except HarnessError as error:
                errors.append(error)
        raise HarnessError(f"{errors[0]} (on a synthetic {_PROBE_SIZES[0]}×{_PROBE_SIZES[0]} image)")


def list_transform_files(*configs: TrainingConfig | None) -> list[TransformFile]:
    """Return the distinct custom transforms of `configs`, in order."""
    entries = [entry for config in configs if config for entry in config.augment]
    distinct = {repr(entry): entry for entry in entries if isinstance(entry, CustomTransformConfig)}
    return list(map(TransformFile, distinct.values()))


def prepare_transforms(*configs: TrainingConfig | None) -> None:
    """Load each custom transform of `configs`. Raise HarnessError if one fails."""
    for file in list_transform_files(*configs):
        file.load_function()
