"""Public building blocks for detectors.

Stored jobs import these names from their copy of a detector, so names and keyword parameters are stable.
"""

from harness.nn.attention import ChannelAttention, FrequencyChannelAttention, SpatialAttention
from harness.nn.backbone import Backbone, rehearse
from harness.nn.correlation import WorkingSize, correlation_percentiles, self_correlation
from harness.nn.cpu_convs import in_cpu_float32, with_cpu_convs
from harness.nn.edge_loss import compute_edge_loss_terms
from harness.nn.filters import (
    BayarConv2d,
    NoiseResidual,
    NormalisedDCT,
    difference_filters,
    per_colour_kernel,
    srm_filters,
)
from harness.nn.key_mapping import KeyRenames, map_state_dict_keys
from harness.nn.layers import (
    BilinearConvTranspose2d,
    at_least_float32,
    conv_norm_relu,
    pad_to_multiple,
    resize,
    resize_aligned,
    resize_antialiased,
    two_class_logit,
    with_glorot_weights,
    with_he_weights,
    with_truncated_he_weights,
    without_autocast,
)
from harness.nn.lora import add_lora
from harness.nn.losses import (
    HybridLoss,
    compute_weighted_cross_entropy,
    focal_loss,
    mask_boundary,
    pixel_cross_entropy,
)
from harness.nn.mix_transformer import MitVariant, MixTransformer, convert_mit_key
from harness.nn.patches import (
    PATCH,
    PatchLSTM,
    class_weighted_cross_entropy,
    cut_patches,
    join_patches,
    patch_labels,
)
from harness.nn.probabilities import convert_probabilities_to_logits
from harness.nn.score_maps import compute_score_logits
from harness.nn.smoothing import DenseCRF, gaussian_sums
from harness.nn.streaming import stream_conv_stack
from harness.nn.timm_weights import check_model_name, load_pretrained_weights, timm_model

__all__ = [
    "PATCH",
    "Backbone",
    "BayarConv2d",
    "BilinearConvTranspose2d",
    "ChannelAttention",
    "DenseCRF",
    "FrequencyChannelAttention",
    "HybridLoss",
    "KeyRenames",
    "MitVariant",
    "MixTransformer",
    "NoiseResidual",
    "NormalisedDCT",
    "PatchLSTM",
    "SpatialAttention",
    "WorkingSize",
    "add_lora",
    "at_least_float32",
    "check_model_name",
    "class_weighted_cross_entropy",
    "compute_edge_loss_terms",
    "compute_score_logits",
    "compute_weighted_cross_entropy",
    "conv_norm_relu",
    "convert_mit_key",
    "convert_probabilities_to_logits",
    "correlation_percentiles",
    "cut_patches",
    "difference_filters",
    "focal_loss",
    "gaussian_sums",
    "in_cpu_float32",
    "join_patches",
    "load_pretrained_weights",
    "map_state_dict_keys",
    "mask_boundary",
    "pad_to_multiple",
    "patch_labels",
    "per_colour_kernel",
    "pixel_cross_entropy",
    "rehearse",
    "resize",
    "resize_aligned",
    "resize_antialiased",
    "self_correlation",
    "srm_filters",
    "stream_conv_stack",
    "timm_model",
    "two_class_logit",
    "with_cpu_convs",
    "with_glorot_weights",
    "with_he_weights",
    "with_truncated_he_weights",
    "without_autocast",
]
