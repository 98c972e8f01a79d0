"""Helpers for the detector tests."""

from harness.config.catalog import DETECTORS
from harness.inference.registry import DetectorFile


def load_detector_class(name):
    return DetectorFile(DETECTORS.find_path(name)).load_class()


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
