"""Full-resolution manipulation trace features, scored by local anomaly detection.

docs/baselines/mantra-net.md lists the published details and this implementation's choices.
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness import Detector
from harness.nn import (
    BayarConv2d,
    at_least_float32,
    per_colour_kernel,
    srm_filters,
    stream_conv_stack,
    with_cpu_convs,
    with_glorot_weights,
    with_he_weights,
    without_autocast,
)

TRUNK_WIDTHS = (16, 32, 64, 64, 128, 128, 128, 256, 256, 256, 256, 256, 256)
ANOMALY_WIDTH = 64
HIDDEN_WIDTH = 8
WINDOW_SIZES = (7, 15, 31)
MIN_STD = 1e-6
BAND_HEIGHT = 128  # The rows of z-scores that `streaming` holds at once.
SRM_ORDER = [3, 4, 5, 0, 1, 2, 6, 7, 8]  # The index in the released weights of each SRM filter here.
PORT_PREFIXES = {
    "IMTFE.init_conv.weight": "extractor.front.free",
    "IMTFE.middle_and_last_block": "extractor.trunk",
    "AnomalyDetector.adaptation.weight": "projection",
    "AnomalyDetector.sigma_F": "z_scores.floor",
    "AnomalyDetector.conv_lstm.cell_list.0.conv.bias": "lstm.from_input.bias",
    "AnomalyDetector.end.0": "head",
}


def pad_symmetric(images: Tensor, width: int) -> Tensor:
    """Pad by reflection including the edge pixel, b a | a b c, which no mode of `F.pad` does."""
    for dim in (2, 3):
        before, after = images.narrow(dim, 0, width), images.narrow(dim, -width, width)
        images = torch.cat([before.flip(dim), images, after.flip(dim)], dim)
    return images


def apply_box_filter(features: Tensor, window: int) -> Tensor:
    """Average `features` over square windows of size `window`, excluding the padding."""
    rows = F.avg_pool2d(features, (1, window), 1, (0, window // 2), count_include_pad=False)
    return F.avg_pool2d(rows, (window, 1), 1, (window // 2, 0), count_include_pad=False)


def create_glorot_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return with_glorot_weights(nn.Conv2d(in_channels, out_channels, 7, padding=3))


def create_trunk_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return with_he_weights(nn.Conv2d(in_channels, out_channels, 3, padding=1, padding_mode="replicate"))


class FrontFilters(nn.Module):
    """Sixteen 5×5 filters and a ReLU: four unconstrained, nine fixed SRM and three Bayar."""

    srm: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.free = nn.Parameter(nn.init.xavier_uniform_(torch.empty(4, 3, 5, 5)))
        self.register_buffer("srm", per_colour_kernel(srm_filters()[:, None]), persistent=False)
        self.bayar = BayarConv2d(3, 3)

    def forward(self, images: Tensor) -> Tensor:
        with without_autocast(images.device):
            kernel = torch.cat([self.free, self.srm, self.bayar.kernel()])
            return F.conv2d(pad_symmetric(images, 2), kernel).relu()


class TraceExtractor(nn.Module):
    """Map RGB in [−1, 1] to a unit vector for each pixel, (N, 256, H, W)."""

    def __init__(self) -> None:
        super().__init__()
        self.front = FrontFilters()
        layers: list[nn.Module] = []
        for widths in pairwise(TRUNK_WIDTHS):
            layers += [create_trunk_conv(*widths), nn.ReLU(inplace=True)]
        self.trunk = with_cpu_convs(nn.Sequential(*layers[:-1]))

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(at_least_float32(self.trunk(self.front(images))), dim=1)


class ZScores(nn.Module):
    """Absolute z-scores against the means of each of `WINDOW_SIZES` and the whole image, (4, N, C, H, W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.floor = nn.Parameter(torch.full((channels, 1, 1), 1e-5))

    def compute_statistics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and its standard deviation, which is at least the floor."""
        variance, mean = torch.var_mean(features, dim=(2, 3), correction=0, keepdim=True)
        # Clamping before the square root keeps the gradient finite on a constant image.
        return mean, torch.maximum(variance, (MIN_STD + self.floor.abs()).square()).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        mean, std = self.compute_statistics(features)
        local_means = [apply_box_filter(features, window) for window in WINDOW_SIZES]
        means = torch.stack([*local_means, mean.expand_as(features)])
        return (features - means).abs() / std


class ConvLSTM(nn.Module):
    """Map a sequence, (T, N, C, H, W), to the last hidden state. The gates use Keras's hard sigmoid."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.from_input = create_glorot_conv(in_channels, 4 * width)
        self.from_hidden = nn.Conv2d(width, 4 * width, 7, padding=3, bias=False)
        nn.init.orthogonal_(self.from_hidden.weight)
        # The channels hold the input gate, the forget gate, the candidate and the output gate.
        self.from_input.bias = nn.Parameter(torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat_interleave(width))

    def forward(self, sequence: Tensor) -> Tensor:
        return self.run_recurrence(self.from_input(sequence.flatten(0, 1)).unflatten(0, sequence.shape[:2]))

    def run_recurrence(self, steps: Iterable[Tensor]) -> Tensor:
        """Return the last hidden state, given the output of `from_input` for each step."""
        for index, step in enumerate(steps):
            if index == 0:
                hidden = cell = torch.zeros_like(step[:, : self.width])
            gates = step + self.from_hidden(hidden)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cell = self.hard_sigmoid(forget_gate) * cell + self.hard_sigmoid(input_gate) * candidate.tanh()
            hidden = self.hard_sigmoid(output_gate) * cell.tanh()
        return hidden

    @staticmethod
    def hard_sigmoid(scores: Tensor) -> Tensor:
        return (0.2 * scores + 0.5).clamp(0, 1)


class ManTraNet(Detector):
    title = "ManTra-Net"
    version = 1
    paper = (
        "Wu, AbdAlmageed and Natarajan, ManTra-Net: Manipulation Tracing Network for Detection and "
        "Localization of Image Forgeries with Anomalous Features, 2019"
    )
    fidelity = "complete description"
    departures = (
        "Trained without the authors' pretraining on 385 manipulation types, whose data is not public. "
        "The loss is unconfirmed, the trunk starts He-normal, and its constraints act in the forward pass."
    )
    unused_parameters = ("z_scores.floor",)  # It has a gradient only for a constant channel.
    released = {
        "files": {
            "MantraNetv4.pt": {
                "url": "https://raw.githubusercontent.com/RonyAbecidan/ManTraNet-pytorch/"
                "1af95cd4cfade7d22251be7abf0bebc0f9c199b0/MantraNet/MantraNetv4.pt",
                "sha256": "365a6dcfadd03845dae236f3cd8ba32b302413846a134ee68309e5048294dd97",
            }
        },
        "page": "https://github.com/RonyAbecidan/ManTraNet-pytorch",
        "licence": "non-commercial use only",
        "note": "The weights are a third party's PyTorch port of the authors' Keras weights.",
        "trained_on": ["ManTra-Net's synthetic forgeries"],
        "mode": "native",
        "options": {"streaming": True},
    }

    def __init__(self, streaming: bool = False) -> None:
        super().__init__()
        self.streaming = streaming
        self.extractor = TraceExtractor()
        self.projection = nn.Parameter(torch.empty(ANOMALY_WIDTH, TRUNK_WIDTHS[-1], 1, 1))
        nn.init.xavier_uniform_(self.projection)
        self.norm = nn.BatchNorm2d(ANOMALY_WIDTH, eps=1e-3, momentum=0.01, affine=False)
        self.z_scores = ZScores(ANOMALY_WIDTH)
        self.lstm = ConvLSTM(ANOMALY_WIDTH, HIDDEN_WIDTH)
        self.head = create_glorot_conv(HIDDEN_WIDTH, 1)

    def forward(self, images: Tensor) -> Tensor:
        if self.streaming and not (self.training or torch.is_grad_enabled()):
            with without_autocast(images.device):
                return torch.cat([self.predict_in_bands(image) for image in images.split(1)])
        traces = self.extractor(2 * images - 1)
        with without_autocast(images.device):  # Z-scores magnify small differences between features.
            z_scores = self.z_scores(self.norm(F.conv2d(traces, F.normalize(self.projection, dim=1))))
        return at_least_float32(self.head(self.lstm(z_scores)))

    def predict_in_bands(self, image: Tensor) -> Tensor:
        """Compute `forward` for one image, holding only the 64 projected channels at its full size."""
        features = image.new_empty(1, *image.shape[2:], ANOMALY_WIDTH).permute(0, 3, 1, 2)
        convs = [layer for layer in self.extractor.trunk if isinstance(layer, nn.Conv2d)]
        projection, top = F.normalize(self.projection, dim=1), 0
        for traces in stream_conv_stack(convs, self.extractor.front(2 * image - 1)):
            bottom = top + traces.shape[2]
            features[:, :, top:bottom] = self.norm(F.conv2d(F.normalize(traces, dim=1), projection))
            top = bottom
        mean, std = self.z_scores.compute_statistics(features)
        features.sub_(mean).div_(std)
        steps = (self.convolve_z_scores(features, window) for window in (*WINDOW_SIZES, None))
        return at_least_float32(self.head(self.lstm.run_recurrence(steps)))

    def convolve_z_scores(self, features: Tensor, window: int | None) -> Tensor:
        """Apply `lstm.from_input` to the z-scores of standardised `features`. No `window` means the image."""
        conv, height = self.lstm.from_input, features.shape[2]
        radius = conv.kernel_size[0] // 2
        outputs = features.new_empty(1, *features.shape[2:], conv.out_channels).permute(0, 3, 1, 2)
        margin = radius + (window or 0) // 2
        for top in range(0, height, BAND_HEIGHT):
            start, bottom = max(top - margin, 0), min(top + BAND_HEIGHT, height)
            band = features[:, :, start : bottom + margin]
            scores = apply_box_filter(band, window).sub_(band).abs_() if window else band.abs()
            # This crops the margin to `radius` rows, or extends it with zeros at the image's border.
            scores = F.pad(scores, (0, 0, radius - (top - start), bottom + radius - start - band.shape[2]))
            outputs[:, :, top:bottom] = F.conv2d(scores, conv.weight, conv.bias, padding=(0, radius))
        return outputs

    def convert_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Map the tensors of the PyTorch port of the authors' Keras weights."""
        tensors = {}
        for name, tensor in state_dict.items():
            for prefix, replacement in PORT_PREFIXES.items():
                name = name.replace(prefix, replacement)
            tensors[name] = tensor
        if not torch.allclose(
            tensors.pop("IMTFE.SRMConv2D.weight")[SRM_ORDER], self.extractor.front.srm.cpu()
        ):
            raise ValueError("IMTFE.SRMConv2D.weight differs from the fixed SRM filters")
        front_order = [*range(4), *(4 + index for index in SRM_ORDER), *range(13, 16)]
        bayar = tensors.pop("IMTFE.BayarConv2D.weight").flatten(2)
        gates = tensors.pop("AnomalyDetector.conv_lstm.cell_list.0.conv.weight")
        return tensors | {
            "extractor.front.bayar.taps": torch.cat([bayar[..., :12], bayar[..., 13:]], dim=2),
            "extractor.trunk.0.weight": tensors["extractor.trunk.0.weight"][:, front_order],
            "z_scores.floor": tensors["z_scores.floor"].squeeze(0),
            "lstm.from_input.weight": gates[:, :ANOMALY_WIDTH],
            "lstm.from_hidden.weight": gates[:, ANOMALY_WIDTH:],
            # The port has no batch-norm statistics. They cancel in a z-score, except against the floor.
            "norm.running_mean": torch.zeros(ANOMALY_WIDTH),
            "norm.running_var": torch.zeros(ANOMALY_WIDTH),
        }
