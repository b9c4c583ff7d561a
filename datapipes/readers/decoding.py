"""Turns files into objects, by handlers that are chosen by the file's extension."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from _native.pipes import combinators
from _native.system.errors import pass_on_interrupt
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, failures, streams
from datapipes.readers import text
from datapipes.readers.encodings import encoding_of
from datapipes.readers.errors import FileFormatError
from datapipes.resuming.place import Place
from instrument import set_key

# Takes an extension and a file's content. Returns None to leave the file to the next handler.
Handler = Callable[[str, Any], Any]

_IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm"})
# Pillow goes by the content, whatever the extension, and has Ghostscript run a PostScript file.
_IMAGE_FORMATS = (
    "JPEG",
    "MPO",
    "PNG",
    "PPM",
    "AVIF",
    "BMP",
    "GIF",
    "ICO",
    "JPEG2000",
    "TIFF",
    "WEBP",
)
_PPM_MAXIMUM = re.compile(rb"P[36](?:(?:\s|#.*\n)+(\d+)){3}")
_IF_TRUSTED_PT = (
    "If you trust the file, put this handler first: "
    "handle_extension('pt', lambda data: torch.load(io.BytesIO(data), weights_only=False))"
)
_IF_TRUSTED_PICKLE = (
    "a pickle can run any code, so it is not loaded by default. If you trust the file, add the "
    "handler handle_extension('pickle pyd', pickle.loads); for its bytes, put bytes in place of "
    "pickle.loads"
)
_IMAGE_SPECS = {  # container, Pillow's mode, and whether the values stay bytes
    **{
        f"{container}{mode}{bits}": (container, mode.upper(), bool(bits))
        for container in ("", "torch", "pil")
        for mode in ("l", "rgb", "rgba")
        for bits in (("",) if container == "pil" else ("", "8"))
    },
    "torch": ("torch", "RGB", False),
    "pil": ("pil", "RGB", False),
}


def extension_extract_fn(pathname: str) -> str:
    """The last extension, without its dot.

    >>> extension_extract_fn("a/b.seg.png")
    'png'
    """
    return os.path.splitext(pathname)[1][1:]


def basichandlers(extension: str, data: bytes) -> Any:
    """Decodes text, class numbers, JSON and torch's `.pt` files.

    >>> basichandlers("cls", b"7"), basichandlers("JSON", b"[1]"), basichandlers("wav", b"")
    (7, [1], None)

    It runs no code from a file: it leaves pickles alone, and loads `.pt` with `weights_only`.
    """
    match extension.lower():
        case "txt" | "text" | "transcript" | "":
            return data.decode(encoding_of(data))
        case "cls" | "cls2" | "class" | "count" | "index" | "inx" | "id":
            try:
                return int(data.decode(encoding_of(data)))
            except ValueError:
                return None
        case "json" | "jsn":
            import json

            return json.loads(data)
        case "pt":
            return _tensors(data)
    return None


def _tensors(data: bytes) -> Any:
    import pickle

    if (torch := sys.modules.get("torch")) is None:
        raise ImportError("import torch before decoding .pt files")
    # Before torch 2.6, a file in its oldest format could run code in spite of `weights_only`.
    if torch.__version__ < "2.6" and not data.startswith(b"PK\3\4"):
        raise ValueError(f"this torch cannot load so old a format safely. {_IF_TRUSTED_PT}")
    try:
        return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        cause = "it is damaged, or holds more than tensors and plain values"
        raise ValueError(f"{cause}. {_IF_TRUSTED_PT}") from error


class ImageHandler:
    """Decodes images with Pillow. `imagespec` is a container, a mode and perhaps `8`.

    >>> ImageHandler("l8")("pgm", b"P5 2 1 255 AB").tolist()
    [[65, 66]]

    The container is nothing for a numpy array (height, width, channels), `torch` for channels
    first, or `pil`. The mode is `l`, `rgb` or `rgba`. With `8` the values are bytes, otherwise
    floats up to 1. `torch` gives a tensor if the program has imported torch, otherwise an array.

    As floats, a grey image of 16 bits keeps them all. One in colour is an error, since Pillow reads
    only 8 of them. With `8` or `pil`, both are scaled to 8 bits.
    """

    def __init__(self, imagespec: str) -> None:
        self.imagespec = arguments.choice("imagespec", imagespec, _IMAGE_SPECS)

    def __call__(self, extension: str, data: bytes) -> Any:
        if extension.lower() not in _IMAGE_EXTENSIONS:
            return None
        import PIL.Image

        container, mode, as_bytes = _IMAGE_SPECS[self.imagespec]
        image = PIL.Image.open(io.BytesIO(data))
        if image.format not in _IMAGE_FORMATS:
            raise ValueError(
                f"it is in the {image.format} format, which needs a handler of your own"
            )
        image.load()
        as_floats, is_deep = container != "pil" and not as_bytes, image.mode.startswith("I")
        has_32_bits = image.mode == "F" or (image.mode, image.format) == ("I", "TIFF")
        if has_32_bits or (as_floats and _has_deep_colour(data)):
            raise ValueError(
                "Pillow would cut its values to 8 bits. Decode it with a handler of your own, or "
                "accept that for a colour image with imagehandler('torchrgb8')"
            )
        if is_deep and not as_floats:  # `convert` alone would clip the values at 255
            image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        if container == "pil":
            return image.convert(mode)
        import numpy

        if is_deep and as_floats:
            array, white = numpy.asarray(image), 65535
            if mode != "L":
                array = numpy.dstack(
                    [array, array, array, numpy.full_like(array, white)][: len(mode)]
                )
        else:
            array, white = numpy.asarray(image if image.mode == mode else image.convert(mode)), 255
        if container == "torch":
            array = numpy.atleast_3d(array).transpose(2, 0, 1).copy()
        if as_floats:
            array = numpy.divide(array, white, dtype="float32")
        torch = sys.modules.get("torch") if container == "torch" else None
        return array if torch is None else torch.from_numpy(array)


imagehandler = ImageHandler


def _has_deep_colour(data: bytes) -> bool:
    """Whether a file has several channels of 16 bits, which Pillow's mode does not show."""
    if data.startswith(b"\x89PNG"):
        bits, colour_type = data[24:26]
        return bits == 16 and colour_type != 0
    header = _PPM_MAXIMUM.match(data)
    return header is not None and int(header[1]) > 255


class _ExtensionHandler:
    def __init__(self, extensions: str, fn: Callable[[Any], Any]) -> None:
        self.endings = tuple(f".{extension}" for extension in extensions.lower().split())
        self.fn = arguments.function("f", fn)

    def __call__(self, key: str, data: Any) -> Any:
        return self.fn(data) if f".{key.lower()}".endswith(self.endings) else None


def handle_extension(extensions: str, f: Callable[[Any], Any]) -> Handler:
    """A handler that applies `f` to the files with any of the space-separated `extensions`.

    >>> handle_extension("wav flac", len)("FLAC", b"abc")
    3
    """
    return _ExtensionHandler(extensions, f)


@functional_datapipe("routed_decode")
class RoutedDecoder(Resumable[tuple[str, Any]]):
    """Yields `(name, object)` for each `(name, stream)`, from the first handler that answers.

    >>> list(RoutedDecoder([("a.json", io.BytesIO(b"[1]")), ("a.bin", io.BytesIO(b"?"))]))
    [('a.json', [1]), ('a.bin', b'?')]

    A handler is called with `key_fn(name)` and the bytes, and returns None to pass. The default
    ones are `basichandlers` and `imagehandler("torch")`. With `basichandlers`, a pickle that no
    other handler takes is an error.

    `basichandlers` decodes `txt`, `text`, `transcript` and files with no extension to `str`. It
    decodes `cls`, `cls2`, `class`, `count`, `index`, `inx` and `id` to `int`, and also reads
    `json`, `jsn` and `pt`. `imagehandler` decodes `jpg`, `jpeg`, `png`, `ppm`, `pgm`, `pbm` and
    `pnm`. The case of an extension does not matter.

    `ImageHandler` describes how images of 16 bits are read. An image of 32 bits needs a handler of
    your own. There are no handlers for video, audio or MATLAB files, but torch's can be passed.
    """

    _one_for_one = _catches_errors = True

    def __init__(
        self,
        datapipe: Iterable[tuple[str, Any]],
        *handlers: Handler,
        key_fn: Callable[[str], Any] = extension_extract_fn,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.key_fn = arguments.function("key_fn", key_fn, takes=1)
        self.handlers: list[Handler] = []
        self.add_handler(*handlers or (basichandlers, ImageHandler("torch")))

    def add_handler(self, *handler: Handler) -> None:
        """Put handlers ahead of the present ones."""
        self.handlers[:0] = [arguments.function("handler", each, takes=2) for each in handler]

    def _open_pass(self, at: Place) -> Iterator[tuple[str, Any]]:
        return combinators.Map(at.input(self.datapipe), failures.catching(self._pair, at.catches))

    def _pair(self, item: Any) -> tuple[str, Any]:
        if isinstance(item, dict):
            raise TypeError(
                "routed_decode needs (name, stream) pairs, not a dict. Put it before .webdataset()"
            )
        name, data = item
        set_key(name)
        return name, self._decode(name, data)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _decode(self, name: str, data: Any) -> Any:
        if hasattr(data, "read"):
            stream = data
            try:
                data = text.binary(name, stream).read()
            finally:
                streams.close(stream)
        key = self.key_fn(name)
        for handler in self.handlers:
            try:
                result = handler(key, data)
            except Exception as error:
                pass_on_interrupt(error)
                ours = handler is basichandlers or type(handler) is ImageHandler
                if not ours or isinstance(error, ImportError | MemoryError):
                    raise
                raise FileFormatError.at(name, None, f"cannot be decoded: {error}") from error
            # JSON's null is an answer too.
            if result is not None or (handler is basichandlers and key.lower() in ("json", "jsn")):
                return result
        if basichandlers in self.handlers and str(key).lower() in ("pickle", "pyd"):
            raise FileFormatError.at(name, None, _IF_TRUSTED_PICKLE)
        return data
