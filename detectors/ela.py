"""Error level analysis: the local error of one more JPEG compression. It needs no training."""

import io
from typing import Annotated

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field
from torch import Tensor

from harness import Detector
from harness.nn import compute_score_logits

WINDOW_SIZE = 9


class ELA(Detector):
    title = "ELA"
    version = 1
    inference_mode = "native"
    paper = "Krawetz, A Picture's Worth: Digital Image Analysis and Forensics, 2007"
    fidelity = "reconstruction"
    departures = "The source defines no score, so the 9×9 mean and the scaling per image are our choices."

    def __init__(self, quality: Annotated[int, Field(ge=1, le=100)] = 90) -> None:
        super().__init__()
        self.quality = quality

    def forward(self, images: Tensor) -> Tensor:
        return compute_score_logits(self.compute_scores, images)

    def compute_scores(self, image: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Return the local mean error relative to its maximum, or zeros if it is the same everywhere."""
        Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=self.quality, subsampling="4:2:0")
        errors = np.maximum.reduce(cv2.split(cv2.absdiff(image, np.asarray(Image.open(stream)))))
        window = (WINDOW_SIZE, WINDOW_SIZE)
        sums = cv2.boxFilter(errors, cv2.CV_64F, window, normalize=False, borderType=cv2.BORDER_REFLECT)
        if sums.min() == sums.max():
            return np.zeros(sums.shape)
        return np.asarray(sums / sums.max(), np.float64)
