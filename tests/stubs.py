"""Small ONNX graphs with the tensor names, types, ranges and mask polarity of the deep inpainters.

Each fills the hole with the mean colour of the known pixels, which exposes a wrong polarity or range.
"""

from pathlib import Path

import onnx
import onnx.parser

_HEADER = '<ir_version: 8, opset_import: ["" : 17]>'

_MEAN_OF_KNOWN = """
    seen = Mul(pixels, known)
    total = ReduceMean<axes = [2, 3]>(seen)
    share = ReduceMean<axes = [2, 3]>(known)
    colour = Div(total, share)
    one = Constant<value = float {1}>()
    hole = Sub(one, weight)
    fill = Mul(colour, hole)
    kept = Mul(pixels, weight)
    whole = Add(kept, fill)
"""


def write_lama_stub(path):
    """Write a 512×512 LaMa stub: image in [0, 1], mask 1 in the hole, output in [0, 255]."""
    return _save_model(
        path,
        "lama (float[1,3,512,512] image, float[1,1,512,512] mask) => (float[1,3,512,512] output)",
        f"""
        unit = Constant<value = float {{1}}>()
        peak = Constant<value = float {{255}}>()
        pixels = Mul(image, peak)
        known = Sub(unit, mask)
        weight = Identity(known)
        {_MEAN_OF_KNOWN}
        output = Identity(whole)
        """,
    )


def write_mi_gan_stub(path):
    """Write an MI-GAN stub: any size, uint8, mask 0 in the hole. It erodes and feathers the hole too."""
    return _save_model(
        path,
        "migan (uint8[1,3,H,W] image, uint8[1,1,H,W] mask) => (uint8[1,3,H,W] result)",
        f"""
        peak = Constant<value = float {{255}}>()
        pixels = Cast<to = 1>(image)
        levels = Cast<to = 1>(mask)
        known = Div(levels, peak)
        grown = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(known)
        weight = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(grown)
        {_MEAN_OF_KNOWN}
        rounded = Round(whole)
        result = Cast<to = 2>(rounded)
        """,
    )


def _save_model(path, signature, body):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(f"{_HEADER} {signature} {{{body}}}"), str(path))
    return path
