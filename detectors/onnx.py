"""Evaluate an ONNX graph that maps an image to a forgery map.

It declares no version, so a job's key covers the graph's external data files as well as the graph.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveFloat
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from harness import Detector, DetectorOutput, HarnessError
from harness.nn import convert_probabilities_to_logits, resize

NORMALIZATIONS = {  # the mean and standard deviation that map [0, 1] to each range
    "unit": (0.0, 1.0),
    "signed": (0.5, 0.5),
    "imagenet": (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
}
INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


def iterate_tensors(graph: Any) -> Iterator[Any]:
    """Yield the constant tensors of `graph` and of its subgraphs."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            for subgraph in (attribute.g, *attribute.graphs):
                yield from iterate_tensors(subgraph)


def create_session(path: Path) -> Any:
    try:
        onnx, onnxruntime = import_module("onnx"), import_module("onnxruntime")
    except ImportError as error:
        raise HarnessError("onnx needs the extra [onnx]; run: pip install onnx onnxruntime") from error
    if not path.is_file():
        raise HarnessError(f"option 'file': {path} is not a file; name an ONNX graph")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        tensors = iterate_tensors(onnx.load_model(path, "protobuf", load_external_data=False).graph)
        names = {
            entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
        }
        for name in sorted(names):  # ONNX Runtime reads them natively, which the job would not record
            (path.parent / name).open("rb").close()
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # protobuf's and ONNX Runtime's errors have no common base class
        raise HarnessError(f"{path} cannot be loaded as an ONNX graph: {error}") from error


class OnnxGraph(Detector):
    title = "ONNX graph"
    departures = "It runs in ONNX Runtime on the CPU, so its parameters and FLOPs are not counted."

    def __init__(
        self,
        file: Path,
        normalization: Literal["unit", "signed", "byte", "imagenet"] = "unit",
        mean: tuple[float, float, float] = (0, 0, 0),
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1),
        channel_order: Literal["rgb", "bgr"] = "rgb",
        layout: Literal["nchw", "nhwc"] | None = None,
        output: str | None = None,
        output_type: Literal["logits", "probabilities", "two-class"] | None = None,
        image_output: str | None = None,
    ) -> None:
        super().__init__()
        self.session = create_session(file.expanduser())
        self.normalization, self.mean, self.std = normalization, mean, std
        self.channel_order, self.output_type = channel_order, output_type

        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            actual = ", ".join(f"{entry.name}: {entry.type} {entry.shape}" for entry in inputs)
            raise HarnessError(f"{file} has the inputs ({actual}); expected one batch of images")
        self.input_name, self.input_dtype = inputs[0].name, INPUT_DTYPES[inputs[0].type]
        if self.input_dtype == torch.uint8 and (normalization, mean, std) != ("byte", (0, 0, 0), (1, 1, 1)):
            raise HarnessError(f"{file} takes uint8; set the option normalization: byte, without mean or std")
        shape = [length if isinstance(length, int) else None for length in inputs[0].shape]
        self.layout = layout or ("nhwc" if shape[3] == 3 and shape[1] != 3 else "nchw")
        if shape.pop(1 if self.layout == "nchw" else 3) not in (3, None):
            raise HarnessError(
                f"{file} takes {inputs[0].shape}; expected 3 channels in the layout {self.layout}"
            )
        self.batch_size, *self.input_size = shape

        names = [entry.name for entry in self.session.get_outputs()]
        output = output or (names[0] if len(names) == 1 else None)
        for option, name in {"output": output, "image_output": image_output or output}.items():
            if name not in names:
                raise HarnessError(
                    f"set the option '{option}' to one of {file}'s outputs: {', '.join(names)}"
                )
        self.output_names = [output, image_output] if image_output else [output]

    @classmethod
    def check(cls, size: int, **options: Any) -> None:
        """Run one image of noise, and refuse an output that contradicts `output_type`."""
        detector = cls(**options)
        image = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
        maps = detector.run_graph(image)[0]
        is_probability = 0 <= maps.min() <= maps.max() <= 1
        is_softmax = is_probability and maps.shape[1] == 2 and (maps.sum(dim=1) - 1).abs().max() < 1e-3
        if is_softmax and detector.output_type != "probabilities":
            raise HarnessError("the output's two classes sum to 1; set the option output_type: probabilities")
        if is_probability and detector.output_type is None:
            raise HarnessError(
                "the output lies in [0, 1]; set the option output_type to probabilities or logits"
            )
        detector.convert_to_logits(maps)

    def check_input_size(self, height: int, width: int) -> None:
        fixed_height, fixed_width = self.input_size
        if fixed_height in (None, height) and fixed_width in (None, width):
            return
        size = fixed_height or fixed_width
        hint = f"set size: {size} (--size {size}), and use any inference mode but 'native'"
        if fixed_width not in (None, size):
            hint = "export it with a square or dynamic input"
        expected = f"{fixed_width or 'W'}×{fixed_height or 'H'}"
        raise HarnessError(f"the graph takes only {expected} images, not {width}×{height}; {hint}")

    def normalize_image(self, image: Tensor) -> Tensor:
        """Convert RGB in [0, 1], (1, 3, H, W), to the graph's input. Statistics follow `channel_order`."""
        pixels = (image.flip(1) if self.channel_order == "bgr" else image).permute(0, 2, 3, 1)
        if self.normalization == "byte":
            pixels = (255 * pixels).round()
        for mean, std in (NORMALIZATIONS.get(self.normalization, (0.0, 1.0)), (self.mean, self.std)):
            pixels = (pixels - torch.tensor(mean)) / torch.tensor(std)
        pixels = pixels.permute(0, 3, 1, 2) if self.layout == "nchw" else pixels
        return pixels.expand(self.batch_size or 1, -1, -1, -1).to(self.input_dtype).contiguous()

    def run_graph(self, image: Tensor) -> list[Tensor]:
        """Return one image's map, (1, C, H, W), and its scores, (1, C), if there is an `image_output`."""
        self.check_input_size(*image.shape[2:])
        arrays = self.session.run(self.output_names, {self.input_name: self.normalize_image(image).numpy()})
        maps, *scores = (torch.from_numpy(array).float() for array in arrays)
        if maps.ndim not in (3, 4):
            raise HarnessError(
                f"'{self.output_names[0]}' has the shape {tuple(maps.shape)}; set 'output' to a map"
            )
        if maps.ndim == 3:
            maps = maps[:, None]
        elif maps.shape[3] < maps.shape[1] and maps.shape[3] <= 2:
            maps = maps.permute(0, 3, 1, 2)
        return [
            resize(maps[:1], image.shape[2:]),
            *(values.reshape(self.batch_size or 1, -1)[:1] for values in scores),
        ]

    def convert_to_logits(self, values: Tensor) -> Tensor:
        """Reduce `values`, (1, C, ...), to logits, (1, 1, ...). Of two classes, the second is forged."""
        channel_count = values.shape[1]
        if self.output_type == "probabilities" and channel_count <= 2:
            return convert_probabilities_to_logits(
                values[:, -1:], "the output", "correct the option output_type"
            )
        if self.output_type == "two-class" and channel_count == 2:
            return values[:, 1:] - values[:, :1]
        if self.output_type in (None, "logits") and channel_count == 1:
            return values
        raise HarnessError(
            f"an output has {channel_count} channels; output_type must be logits for 1, two-class for 2, "
            "or probabilities for either"
        )

    def forward(self, images: Tensor) -> DetectorOutput:
        outputs = [self.run_graph(image) for image in images.detach().float().cpu().split(1)]
        maps, *scores = (
            self.convert_to_logits(torch.cat(column)).to(images.device)
            for column in zip(*outputs, strict=True)
        )
        return DetectorOutput(maps, scores[0][:, 0] if scores else None)
