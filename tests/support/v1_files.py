"""Writing small CNTK v1 files at any model version. `dims` are in the file's order, and arrays in NumPy's."""

import struct

import numpy as np

LENGTHS = np.array([3, 2])
HWC, CHW = 0, 1


def binary(*parts):
    """A text is stored as one, a tuple as a shape, a list as flags, and bytes as they are."""

    def stored(part):
        match part:
            case str():
                return f"{part}\0".encode("utf-16-le")
            case tuple():
                return np.array([len(part), *part], "<u4").tobytes()
            case list():
                return numbers("Q", len(part)) + bytes(part)
        return part

    return b"".join(map(stored, parts))


def numbers(codes, *values):
    return struct.pack(f"<{codes}", *values)


def _names(names):
    return binary(numbers("Q", len(names)), *names)


class File:
    """A network, with seeded values for its inputs: two sequences of unequal length."""

    def __init__(self, version, dtype="float32"):
        self.version, self.dtype = version, np.dtype(dtype)
        self.random = np.random.default_rng(version)
        self.records, self.relations, self.feeds = [], [], {}

    def since(self, version, *parts):
        return binary(*parts) if self.version >= version else b""

    def draw(self, *shape, low=-1, high=1):
        return self.random.uniform(low, high, shape).astype(self.dtype)

    def node(self, kind, *inputs, fields=(), name=None, precision=None):
        name = name or f"n{len(self.records)}"
        precision = precision or ("float" if self.dtype == "float32" else "double")
        self.records.append(binary(self.since(7, precision), kind, name, *fields))
        self.relations.append(binary(name, _names(inputs)))
        return name

    def input(self, name, *dims, **limits):
        """Gives the input's values."""
        shape = numbers("3Q", *dims[1:], dims[0]) if self.version == 1 and len(dims) == 3 else dims
        later = self.since(8, numbers("I", 1), ""), self.since(10, numbers("f", 0))
        self.node("InputValue", fields=(numbers("QQ", np.prod(dims), 0), shape, *later), name=name)
        self.feeds |= {name: self.draw(len(LENGTHS), max(LENGTHS), *dims[::-1], **limits), f"{name}.lengths": LENGTHS}
        return self.feeds[name]

    def matrix(self, values):
        rows = values.shape[-1]
        sizes = numbers("Q", self.dtype.itemsize), "", numbers("iQQ", 0, rows, values.size // rows)
        return binary(b"d", "BMAT", *sizes, values.astype(self.dtype).tobytes(), "EMAT")

    def parameter(self, values, name=None):
        values = np.atleast_1d(values)
        dims = values.shape[::-1]
        if self.version >= 3:
            head = numbers("f", 1), dims
        else:
            head = (numbers("?QQ", True, *dims),) if len(dims) == 2 else (numbers("?QQ", True, 0, 0), dims)
        return self.node("LearnableParameter", fields=(*head, self.matrix(values)), name=name)

    def times(self, w, x, kind="Times", more=b""):
        return self.node(kind, w, x, fields=(self.since(3, numbers("Q", 1)), self.since(12, numbers("i", -1)), more))

    def delay(self, kind, *inputs, size, steps=1, initial=0.1):
        shape = (size,) if self.version >= 4 else numbers("QQ", size, 0)
        first = self.since(2, self.dtype.type(initial).tobytes())
        return self.node(kind, *inputs, fields=(numbers("i", steps), shape, first))

    def window(self, kernel, strides, maps=1, shared=(True,), auto=(False,), pads=((0,), (0,)), pool=0, layout=CHW):
        fixed = binary(kernel, (maps,), strides, list(shared), list(auto), *pads, numbers("iiQ", pool, layout, 0))
        return fixed + self.since(9, b"\0") + self.since(20, (0,)) + self.since(21, b"\0") + self.since(23, b"\0")

    def convolution(self, w, x, *settings, planar=False, **more):
        fields = self.window(*settings, **more), numbers("?", planar), self.since(18, (1,))
        return self.node("Convolution", w, x, fields=fields)

    def planar_convolution(self, w, x, kernel, strides, maps, pad, layout):
        if self.version >= 5:
            return self.convolution(w, x, (*kernel, 1), (*strides, 1), maps, planar=True, auto=[pad], layout=layout)
        return self.node("Convolution", w, x, fields=[numbers("4QII?Q", *kernel, *strides, maps, layout, pad, 0)])

    def to_bytes(self, outputs=()):
        version = self.since(2, "BVersion", numbers("Q", self.version), "EVersion")
        return binary(
            *("BCN", version, numbers("Q", len(self.records)), "BNodeList", *self.records, "ENodeList"),
            *("BRelation", *self.relations, "ERelation", "BRootNodes"),
            *(part for group in ("Feature", "Label", "Criterion", "Eval") for part in _group(group, ())),
            *(*_group("Output", outputs), "ERootNodes", "ECN"),
        )


def _group(title, names):
    return f"B{title}Nodes", _names(names), f"E{title}Nodes"
