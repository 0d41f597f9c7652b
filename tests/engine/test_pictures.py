"""PNG and JPEG files as inputs."""

import base64
import io
import json
import shutil
import struct
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image

from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.batches import read_batches
from nodewise.engine.models.loading import load_model
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.request import ImageOptions, Source
from tests.support.cntk_graphs import Draft
from tests.support.models import model_of, parse, report_on

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
PLANES = np.moveaxis(PIXELS, -1, 0)


def proto_taking(declared, more=""):
    return parse(f"({declared} x{more}) => ({declared} y) {{ y = Identity (x) }}")


def encoded(pixels=PIXELS, form="PNG", **settings):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, form, **settings)
    return buffer.getvalue()


def saved(path, data=None):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encoded() if data is None else data)
    return path


def samples(model, *paths, **options):
    model = model_of(proto_taking(model)) if isinstance(model, str) else model
    return read_batches(model, list(map(Source.local, paths)), ImageOptions(**options))


def tensor(model, *paths, **options):
    (sample,) = samples(model, *paths, **options)
    return sample["x"]


def configured(folder, **config):
    return saved(folder / "preprocessor_config.json", json.dumps(config).encode())


@pytest.mark.parametrize(
    ("declared", "right"),
    [
        ("float[n, 3, 8, 12]", PLANES[None] / 255),
        ("float[n, c, h, w]", PLANES[None] / 255),
        ("float[1, 8, 12, 3]", PIXELS[None] / 255),
        ("float[n, h, w, channels]", PIXELS[None] / 255),
        ("uint8[n, h, w, 3]", PIXELS[None]),
        ("float[3, 8, 12]", PLANES / 255),
        ("float[n, 3, 8, 8]", PLANES[None, ..., 2:10] / 255),
        ("float[n, 1, 8, 12]", np.asarray(Image.fromarray(PIXELS).convert("L"))[None, None] / 255),
        ("float[n, 64]", np.asarray(Image.fromarray(PIXELS).convert("L"))[:, 2:10].reshape(1, 64) / 255),
    ],
)
def test_layout_and_size_come_from_the_input(tmp_path, declared, right):
    got = tensor(declared, saved(tmp_path / "any name"))
    assert got.shape == right.shape
    np.testing.assert_allclose(got, right, 1e-6)


def test_options_give_scale_mean_deviation_and_order_and_the_report_says_so(tmp_path):
    onnx.save(proto_taking("float[n, 3, 8, 12]"), tmp_path / "model.onnx")
    np.savez(tmp_path / "y.npz", y=((PIXELS[..., ::-1] * 0.5 - [1, 2, 3]) / 4).transpose(2, 0, 1)[None].astype("f"))
    images = ImageOptions(0.5, (1, 2, 3), (4,), "bgr")
    report = report_on(tmp_path / "model.onnx", saved(tmp_path / "a.png"), expected=tmp_path / "y.npz", images=images)
    assert report.verdict == "pass"
    assert "BGR, channels first; divided by 2; minus the mean 1, 2, 3; over the deviation 4" in report.remarks[0]


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = Image.open(io.BytesIO(data := encoded(form="JPEG", exif=exif)))
    with collected_remarks() as remarks:
        got = tensor("uint8[n, h, w, 3]", saved(tmp_path / "a.jpg", data))
    np.testing.assert_array_equal(got[0], np.rot90(np.asarray(lying), -1))
    assert "turned upright by EXIF" in remarks[0]


def test_grey_of_16_bits_palettes_and_transparency_read_like_plain_pictures(tmp_path):
    grey, palette = PIXELS[..., 0], Image.fromarray(PIXELS).quantize(256)
    files = {
        encoded(grey.astype(np.uint16) * 257): np.stack([grey] * 3, -1),
        encoded(palette, transparency=bytes(range(96))): np.asarray(palette.convert("RGB")),
        encoded(np.dstack([PIXELS, grey])): PIXELS,
    }
    for data, right in files.items():
        np.testing.assert_array_equal(tensor("uint8[n, h, w, 3]", saved(tmp_path / "a.png", data))[0], right)


@pytest.mark.parametrize(
    ("config", "resized", "box"),
    [
        ({"size": {"height": 5, "width": 6}}, (6, 5), (0, 0, 6, 5)),
        ({"size": 6}, (6, 6), (0, 0, 6, 6)),
        ({"size": {"shortest_edge": 6}, "crop_size": {"height": 4, "width": 4}}, (9, 6), (2, 1, 6, 5)),
        ({"size": 6, "do_center_crop": True, "crop_size": 6}, (9, 6), (1, 0, 7, 6)),
        ({"size": 7, "crop_pct": 0.7}, (15, 10), (4, 1, 11, 8)),
        ({"size": {"shortest_edge": 16, "longest_edge": 18}}, (18, 12), (0, 0, 18, 12)),
        ({"size": 7, "crop_size": 6, "image_processor_type": "LevitImageProcessor"}, (12, 8), (3, 1, 9, 7)),
        ({"size": 6, "do_resize": False}, (12, 8), (0, 0, 12, 8)),
    ],
)
def test_a_preprocessor_config_is_followed(tmp_path, config, resized, box):
    file = configured(tmp_path, resample=3, image_mean=[0.1, 0.2, 0.3], image_std=0.5, **config)
    right = np.asarray(Image.fromarray(PIXELS).resize(resized, Image.Resampling.BICUBIC).crop(box))
    got = tensor("float[n, h, w, 3]", saved(tmp_path / "a.png"), file)
    np.testing.assert_allclose(got[0], (right / 255 - [0.1, 0.2, 0.3]) / 0.5, 1e-5, 1e-6)


def test_mobilevit_is_not_normalised_and_a_free_last_axis_holds_the_channels(tmp_path):
    file = configured(tmp_path, image_mean=0.5, image_std=0.5, image_processor_type="MobileViTImageProcessor")
    np.testing.assert_allclose(tensor("float[n, 8, 12, c]", saved(tmp_path / "a.png"), file)[0], PIXELS / 255, 1e-6)


@pytest.mark.parametrize("place", ["model/model.onnx", "model/onnx/model.onnx", "model", "model.zip"])
def test_the_config_is_found_beside_the_model_and_options_come_before_it(tmp_path, place):
    configured(tmp_path / "model", image_mean=0.5, image_std=0.25, do_pad=True)
    inner = "onnx/model.onnx" if "onnx/" in place else "model.onnx"
    saved(tmp_path / "model" / inner, proto_taking("float[n, 8, 12, 3]").SerializeToString())
    shutil.make_archive(tmp_path / "model", "zip", tmp_path / "model")
    with collected_remarks() as remarks:
        got = tensor(load_model(Source.local(tmp_path / place)), saved(tmp_path / "a.png"), std=(2,))
    np.testing.assert_allclose(got[0], (PIXELS / 255 - 0.5) / 2, 1e-5)
    assert "also asks for do_pad, which was not applied" in remarks[1]


@pytest.mark.parametrize("zipped", [False, True])
def test_a_folder_is_one_batch_in_the_order_of_its_names(tmp_path, zipped):
    for number in (10, 2, 1):
        saved(tmp_path / f"pictures/{number}.PNG", encoded(np.full((4, 4, 3), number, np.uint8)))
    saved(tmp_path / "pictures/labels.csv", b"1,2,3")
    saved(tmp_path / "pictures/odd.webp", b"")
    shutil.make_archive(tmp_path / "pictures", "zip", tmp_path / "pictures")
    with collected_remarks() as remarks:
        got = tensor("uint8[1, 3, 2, 2]", tmp_path / ("pictures.zip" if zipped else "pictures"))
    assert got[:, 0, 0, 0].tolist() == [1, 2, 10]
    assert any("left out" in remark and "odd.webp" in remark for remark in remarks)


def test_pictures_that_keep_different_sizes_are_samples_of_their_own(tmp_path):
    saved(tmp_path / "a.png"), saved(tmp_path / "b.png", encoded(PIXELS[:4])), saved(tmp_path / "c.png")
    assert [s["x"].shape for s in samples("float[n, 3, h, w]", tmp_path)] == [(2, 3, 8, 12), (1, 3, 4, 12)]


def test_a_picture_finds_its_input_among_others(tmp_path):
    np.save(tmp_path / "mask.npy", np.ones((1, 8, 12), np.float32))
    model = model_of(proto_taking("float[n, 3, 8, 12]", ", float[n, 8, 12] mask"))
    assert tensor(model, saved(tmp_path / "cat.png"), tmp_path / "mask.npy").shape == (1, 3, 8, 12)


def test_base64_lines_fill_a_cntk_models_images_and_labels_as_its_reader_would(tmp_path):
    draft, text = Draft(0), base64.b64encode(encoded())
    image, labels = draft.input((3, 8, 12), 2), draft.input((5,), 2)
    model = draft.model(draft.apply("Abs", image), draft.apply("Abs", labels))
    (sample,) = samples(model, saved(tmp_path / "map.txt", b"a\t3\t%s\r\n\n0\t%s\n" % (text, text)))
    np.testing.assert_array_equal(sample[image], np.broadcast_to(PLANES[::-1], (2, 1, 3, 8, 12)))
    assert (sample[labels][:, 0].argmax(1).tolist(), sample[f"{image}.lengths"].tolist()) == ([3, 0], [1, 1])
    with pytest.raises(InputError, match=r"Line 2 of map\.txt is not"):
        samples(model, saved(tmp_path / "map.txt", b"3\t%s\n4\tno Base64" % text))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_the_pixel_limit_holds_before_decoding(tmp_path, side):
    header = b"IHDR" + struct.pack(">II", side, side) + encoded()[24:29]
    data = encoded()[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded()[33:]
    with pytest.raises(Unsupported, match=r"pixels.*80,000,000"):
        samples("float[n, 3, 4, 4]", saved(tmp_path / "a.png", data))


@pytest.mark.parametrize(
    ("declared", "data", "options", "words"),
    [
        ("float[n, 3, 4, 4]", encoded()[:60], {}, "no whole PNG or JPEG"),
        ("float[n, 3, 4, 4]", encoded(form="GIF"), {}, "not PNG or JPEG"),
        ("float[n, 10]", encoded(), {}, "no image of 1, 3 or 4 channels"),
        ("float[n, 1, 4, 4]", encoded(), {"mean": (1, 2, 3)}, "has 3 values, but"),
        ("uint8[n, 3, 4, 4]", encoded(), {"scale": 0.3}, "do not fit that type"),
        ("float[n, 2]", b"[[1, 2]]", {"scale": 0.3}, "none was given"),
    ],
    ids=range(6),
)
def test_what_does_not_fit_is_refused(tmp_path, declared, data, options, words):
    with pytest.raises(InputError, match=words):
        samples(declared, saved(tmp_path / "a", data), **options)


@pytest.mark.parametrize("config", [{"size": "big"}, {"image_std": [0], "do_normalize": True}, {"resample": 9}])
def test_a_faulty_config_is_named(tmp_path, config):
    with pytest.raises(InputError, match=r"Cannot read preprocessor_config\.json"):
        samples("float[n, 3, 4, 4]", saved(tmp_path / "a.png"), configured(tmp_path, **config))
