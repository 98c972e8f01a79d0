from torch import nn

from harness import Detector


class Plain(Detector):
    def __init__(self, side: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 1, side, padding="same")

    def forward(self, images):
        return self.conv(images - 0.5)
