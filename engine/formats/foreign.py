"""Naming the files that people give in place of a model or of tensors."""

import re
from collections.abc import Iterable

HEAD_BYTES = 4096
TORCH = "a PyTorch file, and nodewise opens no pickle. Export a model with torch.onnx.export, and save tensors as .npz"
TENSORFLOW = "a TensorFlow or Keras file. Convert a model with tf2onnx, and save tensors as .npz"

# The first pattern that matches the start of the file names it.
BY_HEAD = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": "an HTML page. Download the raw file, not its page",
    rb"\s*<(\?xml|Error>)": "an XML document, such as a server's error message or an OpenVINO model",
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": TORCH,
    rb"\x80[\x02\x03][c}\](]|\x80[\x04\x05]\x95": "a Python pickle, which nodewise never opens since it can run code",
    rb"\x89HDF\r\n": "an HDF5 file, as TensorFlow and Keras save. Convert a model with tf2onnx; save tensors as .npz",
    rb"....TFL3": "a TensorFlow Lite model. Convert it with tf2onnx",
    rb"....ORTM": "a model in onnxruntime's own .ort format. Give the ONNX model that it was made from",
    rb"GGUF": "a GGUF model",
    rb"\x1f\x8b\x08|.{257}ustar|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ": "an archive other than a zip. Unpack it first",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftyp(hei|mif|avi)": "an image, but not PNG or JPEG. Convert it",
    # A SavedModel is a version and then field 2. A frozen graph is a list of nodes, each a name and then an operator.
    # A CNTK file opens the same way, and has placeholders too, but its first field is a key in plain letters.
    rb"\x08\x01\x12[\x80-\xff]*.\x0a(?!.[a-z_]+\x12).*(serve|Placeholder|VarHandleOp)": TENSORFLOW,
    rb"\x0a[\x80-\xff]*.\x0a.{1,200}\x12(\x0bPlaceholder|\x05Const|\x04NoOp)": TENSORFLOW,
}
BY_MEMBER = {
    r"(^|/)data\.pkl$|\.pth?$": TORCH,
    r"(^|/)saved_model\.pb$|\.h5$": TENSORFLOW,
    r"^xl/workbook\.xml$": "an Excel workbook. Save the sheet as CSV",
}


def kind_of_file(data: bytes) -> str | None:
    """What the file is, as words that follow "is"."""
    return next((kind for mark, kind in BY_HEAD.items() if re.match(mark, data[:HEAD_BYTES], re.DOTALL)), None)


def kind_of_folder(members: Iterable[str]) -> str | None:
    return next((kind for member in members for mark, kind in BY_MEMBER.items() if re.search(mark, member)), None)
