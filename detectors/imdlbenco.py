"""Evaluate or train a model that is written to IMDLBenCo's interface, without IMDLBenCo installed.

It declares no version, so a job's key covers the model's file and every module that the file imports.
docs/baselines/imdlbenco.md lists what the model receives.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
from pydantic import Field
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from harness import Detector, DetectorOutput, HarnessError
from harness.nn import convert_probabilities_to_logits

PACKAGE = "IMDLBenCo"
REGISTRY_NAMES = ("MODELS", "POSTFUNCS", "DATASETS")
MAX_RELATIVE_IMPORT_LEVEL = 3


class Registry(dict[str, Any]):
    """A stand-in for one of IMDLBenCo's registries."""

    def register_module(self, name: str | None = None, force: bool = False, module: Any = None) -> Any:
        def register_entry(entry: Any) -> Any:
            self[name or entry.__name__] = entry
            return entry

        return register_entry if module is None else register_entry(module)


def make_absolute(file: Path) -> Path:
    path = file.expanduser()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def create_package(name: str, directories: list[str]) -> ModuleType:
    """Return a package whose submodules are in `directories`, without running an `__init__.py`."""
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = directories
    return module_from_spec(spec)


@contextmanager
def install_registries(registries: Mapping[str, Registry], path: Path) -> Iterator[None]:
    """Make `IMDLBenCo.registry` provide `registries` within the block.

    The package's other modules are found if it is installed, or is a parent directory of `path`.
    """

    def remove_modules() -> dict[str, ModuleType]:
        return {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == PACKAGE
        }

    checkouts = [str(parent.parent) for parent in path.parents if parent.name == PACKAGE]
    spec = PathFinder.find_spec(PACKAGE, [*checkouts, str(Path.cwd()), *sys.path])
    package = create_package(PACKAGE, list(spec.submodule_search_locations or []) if spec else [])
    registry_module = ModuleType(f"{PACKAGE}.registry")
    vars(registry_module).update(registries)
    vars(package).update(registries, registry=registry_module)
    original_modules = remove_modules()
    sys.modules.update({module.__name__: module for module in (package, registry_module)})
    try:
        yield
    finally:
        remove_modules()
        sys.modules.update(original_modules)


def import_model_file(file: Path) -> ModuleType:
    """Import `file`, whose own imports may be absolute or relative. The module gets a `__registries__`."""
    path = make_absolute(file)
    if not path.is_file() or path.suffix != ".py":
        raise HarnessError(f"option 'file': {file} is not a Python file; name the one that defines the model")
    package_name = f"imdlbenco_model_{sha256(bytes(path)).hexdigest()[:16]}"
    for level, directory in enumerate(reversed(path.parents[:MAX_RELATIVE_IMPORT_LEVEL])):
        package_name += f".{directory.name.replace('.', '_')}" if level else ""
        sys.modules.setdefault(package_name, create_package(package_name, [str(directory)]))
    name = f"{package_name}.{path.stem.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]

    packages = list(takewhile(lambda directory: (directory / "__init__.py").is_file(), path.parents))
    directories = dict.fromkeys(map(str, [path.parent, (packages or [path])[-1].parent]))
    sys.path[:0] = [directory for directory in directories if directory not in sys.path]
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    registries = vars(module)["__registries__"] = {kind: Registry() for kind in REGISTRY_NAMES}
    try:
        with install_registries(registries, path):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def find_model(module: ModuleType, name: str | None) -> tuple[type[nn.Module], Callable[..., Any] | None]:
    """Return the model class `name`, or else the only registered one, and its post function."""
    registered = module.__registries__["MODELS"]
    classes = {
        key: value
        for key, value in (vars(module) | registered).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    own_names = [key for key, value in classes.items() if value.__module__ == module.__name__]
    choices = [key for key in own_names if key in registered] or list(registered) or own_names
    if name is None and len(choices) == 1:
        name = choices[0]
    if name is None or name not in classes:
        problem = f"has no model '{name}'" if name else f"has {len(choices)} models"
        hint = f"set the option 'model' to one of {', '.join(choices)}" if choices else "define an nn.Module"
        raise HarnessError(f"{module.__file__} {problem}; {hint}")
    post_functions = {key.lower(): value for key, value in module.__registries__["POSTFUNCS"].items()}
    return classes[name], post_functions.get(f"{name}_post_func".lower())


def compute_edge_masks(masks: Tensor, valid_masks: Tensor, width: int) -> Tensor:
    """Return where the forged and the authentic regions overlap once a `width`×`width` cross dilates both."""
    regions = torch.cat([masks, 1 - masks], dim=1) * valid_masks
    dilated = torch.maximum(
        F.max_pool2d(regions, (1, width), 1, (0, width // 2)),
        F.max_pool2d(regions, (width, 1), 1, (width // 2, 0)),
    )
    return dilated.amin(dim=1, keepdim=True) * valid_masks


class IMDLBenCoModel(Detector):
    title = "IMDLBenCo model"
    checkpoint_antialias = False

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        file: Path,
        model: str | None = None,
        arguments: dict[str, Any] | None = None,
        edge_mask_width: Annotated[int, Field(ge=1)] = 7,
        if_predcit_label: bool = False,  # IMDLBenCo's spelling
        image_head: bool = True,
    ) -> None:
        super().__init__()
        module = import_model_file(file)
        model_class, self.post_function = find_model(module, model)
        self.edge_mask_width, self.if_predcit_label = edge_mask_width, if_predcit_label
        self.image_head = image_head
        with install_registries(module.__registries__, make_absolute(file)):
            self.model = model_class(**(arguments or {}))
        parameters = inspect.signature(self.model.forward).parameters
        has_keywords = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self.input_names = None if has_keywords else set(parameters)
        for name, values in {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}.items():
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        if options.get("edge_mask_width", 1) % 2 == 0:
            raise HarnessError(f"option 'edge_mask_width' is {options['edge_mask_width']}; it must be odd")
        model_class, _ = find_model(import_model_file(options["file"]), options.get("model"))
        signature = inspect.signature(model_class)
        try:
            bound = signature.bind(**(options.get("arguments") or {}))
        except TypeError as error:
            raise HarnessError(
                f"option 'arguments' does not fit {model_class.__name__}{signature}: {error}"
            ) from error
        bound.apply_defaults()
        # IMDLBenCo passes its run's image size to a parameter of this name.
        if isinstance(image_size := bound.arguments.get("image_size"), int) and image_size != size:
            raise HarnessError(
                f"{model_class.__name__} has image_size={image_size}, but the size is {size}. Set the option "
                f"arguments: {{image_size: {size}}}, or, if it was trained at {image_size}, "
                f"set size: {image_size} (--size {image_size})"
            )

    def run_model(
        self, images: Tensor, masks: Tensor, valid_masks: Tensor, **flags: bool
    ) -> Mapping[str, Any]:
        """Call the model with one of IMDLBenCo's batches."""
        shapes = torch.stack([valid_masks.amax(dim=axis).sum(dim=(1, 2)) for axis in (3, 2)], dim=1).long()
        batch: dict[str, Any] = {
            "image": ((images - self.mean) / self.std).contiguous(),  # a model may call `view` on it
            "mask": masks,
            "label": (masks.amax(dim=(1, 2, 3)) > 0).long(),
            "edge_mask": compute_edge_masks(masks, valid_masks, self.edge_mask_width),
            "shape_mask": valid_masks,
            "origin_shape": shapes,
            "shape": shapes.clone(),
            "name": ["image.png"] * len(images),  # a real name can reveal the label
        }
        if self.post_function:
            columns = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), batch)
            samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
            for sample in samples:
                self.post_function(sample)
            batch = tree_map_only(Tensor, lambda tensor: tensor.to(images.device), default_collate(samples))
        inputs = batch | flags
        outputs = self.model(
            **{name: inputs[name] for name in inputs if name in (self.input_names or inputs)}
        )
        if not isinstance(outputs, Mapping):
            raise HarnessError(
                f"the model returned a {type(outputs).__name__}; expected a dict with 'pred_mask'"
            )
        return outputs

    def forward(self, images: Tensor) -> DetectorOutput:
        masks = torch.zeros_like(images[:, :1], memory_format=torch.contiguous_format)
        outputs = self.run_model(images, masks, torch.ones_like(masks))
        maps, scores = get_output(outputs, "pred_mask"), outputs.get("pred_label")
        maps = maps[:, None] if maps.ndim == 3 else maps
        if maps.shape != masks.shape:
            raise HarnessError(
                f"pred_mask has the shape {tuple(maps.shape)}, expected {tuple(masks.shape)}; if the model's "
                f"output size is fixed, set size: {maps.shape[-1]} and use any inference mode but 'native'"
            )
        mask_logits = convert_probabilities_to_logits(maps, "pred_mask", "apply a sigmoid to it in the model")
        if scores is None or not self.image_head:
            return DetectorOutput(mask_logits)
        hint = "return one probability for each image, or set the option image_head: false"
        if not isinstance(scores, Tensor) or scores.numel() != len(images):
            raise HarnessError(f"pred_label is not a tensor of {len(images)} values; {hint}")
        return DetectorOutput(
            mask_logits, convert_probabilities_to_logits(scores.reshape(-1), "pred_label", hint)
        )

    def loss(self, images: Tensor, masks: Tensor, *, valid_masks: Tensor | None = None) -> dict[str, Tensor]:
        """Return `backward_loss` as the total, and the scalars of `visual_loss`, which are only logged."""
        valid_masks = torch.ones_like(masks) if valid_masks is None else valid_masks
        outputs = self.run_model(
            images, masks * valid_masks, valid_masks, if_predcit_label=self.if_predcit_label
        )
        terms = {
            str(name): torch.as_tensor(value, device=images.device).detach().float().mean()
            for name, value in (outputs.get("visual_loss") or {}).items()
            if isinstance(value, Tensor | float | int)
        }
        return terms | {"total": get_output(outputs, "backward_loss")}

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"model.{name}": tensor for name, tensor in state_dict.items()}


def get_output(outputs: Mapping[str, Any], name: str) -> Tensor:
    if not isinstance(output := outputs.get(name), Tensor):
        raise HarnessError(
            f"the model returned no tensor '{name}'; its keys are {', '.join(map(str, outputs))}"
        )
    return output
