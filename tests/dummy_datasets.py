"""Small synthetic copies of the public datasets, with their real layouts and file name formats.

Every image is noise, and brighter where it is forged.
"""

from itertools import product
from pathlib import Path

import numpy as np

from harness.data.image_io import read_image
from tests.support import save_image

HEIGHT, WIDTH = 40, 48
MIN_FORGED_LEVEL = 220  # forged pixels are above this level, and all others below it

NIST_HEADER = (
    "TaskID|ProbeFileID|ProbeFileName|ProbeMaskFileName|IsTarget|IsManipulationTypeRemoval|"
    "IsManipulationTypeSplice|IsManipulationTypeCopyClone|BaseFileName"
)


def _save_pixels(path, pixels):
    save_image(path, pixels, **({"quality": 100} if Path(path).suffix == ".jpg" else {}))


class DummyDatasets:
    def __init__(self, root, count=20):
        self.root, self.count, self.rng = Path(root), count, np.random.default_rng(0)

    def write_datasets(self, *cards):
        for card in cards:
            getattr(self, f"write_{card.replace('-', '_')}")(self.root / card)
        return self.root

    def write_photo(self, path):
        pixels = self.rng.integers(0, 140, (HEIGHT, WIDTH, 3), np.uint8)
        _save_pixels(path, pixels)
        return pixels

    def write_forgery(self, path):
        """Write an image, and return the masks of its two forged squares: target and source."""
        pixels, (target, source) = self.write_photo(path), np.zeros((2, HEIGHT, WIDTH), bool)
        top = 8 * self.rng.integers(3)
        target[top : top + 16, :16] = source[16:32, 32:] = True
        pixels[target | source] = 240
        _save_pixels(path, pixels)
        return target, source

    def write_pair(self, image, mask, forged=255):
        region = np.logical_or(*self.write_forgery(image))
        save_image(mask, np.where(region, forged, 255 - forged).astype(np.uint8))

    def write_casia1(self, root):
        for index in range(2 * self.count):
            kind, directory, donor = (
                ("D", "Sp", f"arc{index:04}") if index % 2 else ("S", "CM", f"ani{index:04}")
            )
            stem = f"Sp_{kind}_CND_A_ani{index:04}_{donor}_{index + 300:04}"
            self.write_pair(
                root / f"Sp/{stem}.jpg", root / f"CASIA 1.0 groundtruth/{directory}/{stem}_gt.png"
            )
            self.write_photo(root / f"Au/Au_ani_{index:04}.jpg")

    def write_casia2(self, root):
        """Its first splice has the host of CASIA v1's first splice."""
        for index in range(1, self.count + 1):
            stem = (
                f"Tp_D_CRN_M_N_{'pla' if index > 1 else 'ani'}{index:05}_nat{index + 10000}_{index + 10100}"
            )
            self.write_pair(root / f"Tp/{stem}.tif", root / f"CASIA 2 Groundtruth/{stem}_gt.png")
            self.write_photo(root / f"Au/Au_pla_{index:05}.jpg")

    def write_casia_cmfd(self, root):
        for index in range(self.count):
            stem = f"Tp_S_NNN_S_N_sec{index:05}_sec{index:05}_{index + 100:05}"
            target, source = self.write_forgery(root.parent / f"casia2/Tp/{stem}.jpg")
            save_image(root.parent / f"casia2/CASIA 2 Groundtruth/{stem}_gt.png", target | source)
            colours = np.stack([target, source, ~(target | source)], axis=2).astype(np.uint8) * 255
            save_image(root / f"Data/CASIA-CMFD/GT_Mask/{stem}.png", colours)

    def write_columbia(self, root):
        for index in range(self.count):
            stem = f"canong3_canonxt_sub_{index + 1:02}"
            region = np.logical_or(*self.write_forgery(root / f"4cam_splc/{stem}.tif"))
            colours = np.where(region[..., None], (0, 200, 0), (200, 0, 0)).astype(np.uint8)
            save_image(root / f"4cam_splc/edgemask/{stem}_edgemask.jpg", colours, quality=100, subsampling=0)
            self.write_photo(root / f"4cam_auth/canong3_02_sub_{index + 1:02}.tif")

    def write_carvalho(self, root):
        for index in range(1, self.count + 1):
            base = root / "tifs-database"
            name = f"splicing-{index:02}.png"
            self.write_pair(base / "DSO-1" / name, base / "DSO-1-Fake-Images-Masks" / name, forged=0)
            for other in (f"DSO-1/normal-{index:02}.png", f"DSI-1/{name}"):
                self.write_photo(base / other)

    def write_comofod(self, root):
        directory = root / "CoMoFoD_small_v2"
        for index in range(1, self.count + 1):
            self.write_pair(directory / f"{index:03}_F.png", directory / f"{index:03}_B.png")
            for suffix in ("O.png", "M.png", "O_JC5.jpg", "F_IB1.png", "F_JC9.jpg"):
                self.write_photo(directory / f"{index:03}_{suffix}")

    def write_coverage(self, root):
        for index in range(1, self.count + 1):
            target, source = self.write_forgery(root / f"image/{index}t.tif")
            self.write_photo(root / f"image/{index}.tif")
            for suffix, mask in (("forged", target), ("copy", source), ("paste", ~target)):
                save_image(root / f"mask/{index}{suffix}.tif", mask)

    def write_cocoglide(self, root):
        rows = ["real,fake,mask,prompt"]
        for index in range(self.count):
            paths = (
                f"real/a b_{index}.png",
                f"fake/glide_inpainting_val2017_{index}_up.png",
                f"mask/a b_{index}_mask.png",
            )
            self.write_photo(root / paths[0])
            self.write_pair(root / paths[1], root / paths[2])
            rows.append(",".join([*paths, "a b"]))
        (root / "table.csv").write_text("\n".join(rows))

    def write_nist16(self, root):
        rows, base = [NIST_HEADER], root / "NC2016_Test0613"
        for index in range(self.count):
            image, mask = (
                f"probe/NC2016_{index:04}.jpg",
                f"reference/manipulation/mask/NC2016_{index + 3000}.png",
            )
            self.write_pair(base / image, base / mask, forged=0)
            rows.append(
                f"Manipulation|NC2016_{index:04}|{image}|{mask}|Y|N|Y|N|world/NC2016_{index // 2 + 7000}.jpg"
            )
            rows.append(f"Manipulation|NC2016_{index + 5000}|probe/NC2016_{index + 5000}.jpg||N|N|N|N|")
            for other in (f"probe/NC2016_{index + 5000}.jpg", f"probe/NC2016_{index + 6000}.jpg"):
                self.write_photo(base / other)
        (base / "reference/manipulation/NC2016-manipulation-ref.csv").write_text("\n".join(rows))

    def write_imd2020(self, root):
        for index in range(self.count):
            directory = root / f"IMD2020/1a{index:02}ud"
            self.write_pair(
                directory / f"c8t{index}ng_0.{('jpg', 'png')[index % 2]}",
                directory / f"c8t{index}ng_0_mask.png",
            )
            self.write_photo(directory / f"1a{index:02}ud_orig.jpg")

    def write_diverse_inpainting(self, root):
        for index in range(self.count):
            directory = root / "DiverseInpaintingDataset" / ("CA", "TE")[index % 2]
            self.write_pair(directory / f"{index // 2:05}.png", directory / f"{index // 2:05}_mask.png")

    def write_korus(self, root):
        for index in range(self.count):
            camera, stem = ("Canon_60D", f"DPP{index:04}") if index % 2 else ("Nikon_D90", f"r{index:08x}t")
            target, source = self.write_forgery(root / camera / f"tampered-realistic/{stem}.TIF")
            save_image(
                root / camera / f"ground-truth/{stem}.PNG", (255 * target + 128 * source).astype(np.uint8)
            )
            self.write_photo(root / camera / f"pristine/{stem}.TIF")

    def write_in_the_wild(self, root):
        for index in range(self.count):
            base = root / "label_in_wild"
            self.write_pair(base / f"images/im{index}_edit1.jpg", base / f"masks/im{index}_edit1.png")

    def write_fantastic_reality(self, root):
        base = root / "FantasticReality_v1/dataset"
        (base / "SegmentationFake").mkdir(parents=True, exist_ok=True)
        for index in range(self.count):
            stem = f"IMG_{index:07}_IMG_{index + 5000:07}"
            target, source = self.write_forgery(base / f"ColorFakeImages/{stem}.jpg")
            labels = (target + 2 * source).astype(np.uint8)[..., None]
            np.savez_compressed(base / f"SegmentationFake/{stem}.npz", labels)
            self.write_photo(base / f"ColorRealImages/IMG_{index:07}.jpg")

    def write_tampcoco(self, root):
        """Each part has `count` images. Those of `bcmc` are recompressed copies of those of `bcm`."""
        for index, (offset, part) in product(range(self.count), enumerate(("sp", "cm", "bcm"), 1)):
            first = 1000 * offset + index
            second, suffix = first + 500 * (part == "sp"), ("", "_RT-5.8_RS1.18")[index % 2]
            image = root / f"{part}_images/88_{first:012}.jpg_{second:012}.jpg{suffix}.jpg"
            self.write_pair(image, root / f"{part}_masks/88_{first:012}.png_{second:012}.png{suffix}.png")
            if part == "bcm":
                name = f"88_{first:012}_aligned_Q97.jpg_{second:012}_aligned_Q97.jpg{suffix}_aligned_Q97.jpg"
                save_image(root / "bcmc_images" / name, read_image(image), quality=97)

    def write_compraise(self, root):
        for index in range(self.count):
            for suffix in ("", ("_aligned_Q88", "_crop_r0c3_Q78", "_resize_0.96_Q84")[index % 3]):
                self.write_photo(root / f"compRAISE/r{index:08x}t_Q79{suffix}.jpg")

    def write_defacto(self, root):
        for index in range(self.count):
            kind = ("copymove", "inpainting", "splicing_1", "splicing_7")[index % 4]
            stem, suffix = f"{index // 4}_{index + 7000:012}", "tif" if "splicing" in kind else "jpg"
            mask = np.logical_or(*self.write_forgery(root / f"{kind}_img/img/{stem}.tif"))
            save_image(root / f"{kind}_annotations/probe_mask/{stem}.{suffix}", mask.astype(np.uint8) * 255)
            save_image(root / f"{kind}_annotations/donor_mask/{stem}.tif", ~mask)

    def write_shared_mask(self, images, mask):
        """Write `images` that differ but have the same forged region, and that region to `mask`."""
        region = np.logical_or(*self.write_forgery(images[0]))
        for path in images[1:]:
            _save_pixels(path, np.where(region[..., None], np.uint8(240), self.write_photo(path)))
        save_image(mask, region)

    def write_autosplice(self, root):
        for photo in range(39400, 39400 + self.count):
            images = [
                f"Forged_JPEG{quality}/{photo}_{edit}.jpg" for quality in (75, 90, 100) for edit in (0, 1)
            ]
            self.write_shared_mask([root / path for path in images], root / f"Mask/{photo}_mask.png")
            self.write_photo(root / f"Authentic/{photo}.jpg")

    def write_tgif(self, root):
        parts_by_mask = {
            ".png_ps_mask": {"sd2-sp": "ps_mask.png_sd2", "ps-sp": "ps"},
            "_512": {"sd2-fr": "sd2-512"},
            "_1024": {"sdxl-fr": "sdxl-1024"},
        }
        for index in range(self.count):
            photo = f"{('training', 'validation', 'testing')[index % 3]}/hot dog/{index + 9000}"
            stem = f"{photo}_mask_{('bbox', 'segm')[index % 2]}"
            for mask_suffix, parts in parts_by_mask.items():
                images = [
                    root / f"{part}/{stem}.png_{suffix}_{index % 3}.png" for part, suffix in parts.items()
                ]
                self.write_shared_mask(images, root / f"masks/{stem}{mask_suffix}.png")
            for other in (f"orig/{photo}_orig.png", f"orig/{photo}_orig_512.png", f"masks/{stem}.png"):
                self.write_photo(root / other)

    def write_places2(self, root):
        for index in range(3 * self.count):
            self.write_photo(
                root / "data_256" / ("a/abbey", "b/bakery/shop")[index % 2] / f"{index // 2 + 1:08}.jpg"
            )
