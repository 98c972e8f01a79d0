"""`harness download`: fetch all weights that a protocol needs, for machines without a network."""

from collections.abc import Sequence

from harness.errors import HarnessError, map_collecting_errors
from harness.inference.registry import DetectorSpec
from harness.inference.released import locate_checkpoint
from harness.runner.plan import make_plan
from harness.synthesis.inpainters import ONNX_INPAINTERS


def download_weights(
    protocol: str, overrides: Sequence[str], detectors: Sequence[str], backbones: Sequence[str]
) -> list[str]:
    """Fetch released weights, pretrained backbones and deep inpainters, and describe each. It needs no data.

    A failure does not stop the other downloads; all are raised together.
    """
    plan = make_plan(protocol, overrides, detectors, backbones)
    generators = [plan.protocol.data[name].generate for name in plan.protocol.datasets]
    inpainters = {
        config.inpainter
        for config in generators
        if config and config.inpainter in ONNX_INPAINTERS and not config.weights
    }

    def fetch_weights(source: DetectorSpec | str) -> str:
        if isinstance(source, str):
            return f"{source}: {ONNX_INPAINTERS[source].resolve_weights_file(None)}"
        return f"{source.label}: {_build_once(source)}"

    sources: list[DetectorSpec | str] = [*plan.specs, *sorted(inpainters)]
    return list(map_collecting_errors(sources, fetch_weights).values())


def _build_once(spec: DetectorSpec) -> str:
    """Build the detector as its first job will, which fills the caches of the libraries that it uses."""
    from harness.inference.building import build_detector, build_from_checkpoint

    try:
        (build_from_checkpoint if spec.checkpoint else build_detector)(spec, 0)
    except Exception as error:
        raise HarnessError(f"{spec.label}: {spec.file.format_exception(error)}") from error
    return str(locate_checkpoint(spec)) if spec.checkpoint else "ready"
