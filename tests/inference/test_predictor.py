import pytest
import torch

from harness import Detector, HarnessError
from harness.inference.predictor import Predictor

CPU = torch.device("cpu")


class DropoutDetector(Detector):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 1), torch.nn.Dropout(0.5))

    def forward(self, images):
        return self.layers(images)


def test_predict_logits_uses_evaluation_mode_and_float32_without_gradients():
    detector, images = DropoutDetector().train(), torch.rand(2, 3, 8, 6)
    with torch.autocast("cpu"):
        logits = Predictor(detector, CPU).predict_logits(images)
    assert torch.equal(logits, detector.layers[0](images)) and not logits.requires_grad


@pytest.mark.parametrize(
    ("output", "description"), [(torch.zeros(2, 8, 6), r"shape \(2, 8, 6\)"), ((), "tuple")]
)
def test_predict_logits_rejects_an_invalid_output(output, description):
    detector = Detector()
    detector.forward = lambda images: output
    with pytest.raises(HarnessError, match=rf"returned {description} .* expected shape \(2, 1, 8, 6\)"):
        Predictor(detector, CPU).predict_logits(torch.rand(2, 3, 8, 6))
