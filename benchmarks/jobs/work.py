"""Each job's data, and the functions that all contenders call."""

from __future__ import annotations

import asyncio
import functools
import gzip
import http.client
import json
import os
import random
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy

BATCH, PICTURES, SHARDS, LATENCY_S = 32, 256, 8, 0.02
SIDE, TOKENS = 224, 256

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # or the tokenizer would do the loader's part
os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def write_pictures(folder: Path) -> None:
    import PIL.Image

    noise = numpy.random.default_rng(0)
    for number in range(PICTURES):
        pixels = noise.integers(0, 255, (60, 80, 3), "uint8")
        PIL.Image.fromarray(pixels).resize((500, 375)).save(folder / f"{number}.jpg", quality=90)


def pictures(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.jpg")))


def augment(path: str) -> Any:
    import PIL.Image

    left, top = random.randrange(150), random.randrange(50)
    picture = PIL.Image.open(path).convert("RGB")
    picture = picture.resize((SIDE, SIDE), PIL.Image.BILINEAR, (left, top, left + 320, top + 320))
    if random.random() < 0.5:
        picture = picture.transpose(PIL.Image.FLIP_LEFT_RIGHT)
    return numpy.array(picture)


def write_shards(folder: Path, copies: int = 2) -> None:
    from tokenizers import Tokenizer

    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(errors="replace") for path in files)
    lines = [json.dumps({"text": text[at : at + 800]}) for at in range(0, len(text), 800)]
    for shard in range(SHARDS * copies):
        with gzip.open(folder / f"{shard:04}.jsonl.gz", "wt", compresslevel=1) as file:
            file.writelines(f"{line}\n" for line in lines[shard % SHARDS :: SHARDS])


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.jsonl.gz")))


def records(paths: Iterable[str]) -> Iterator[dict[str, str]]:
    for path in paths:
        with gzip.open(path, "rt") as file:
            yield from map(json.loads, file)


@functools.cache
def tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded.enable_truncation(TOKENS)
    loaded.enable_padding(length=TOKENS)
    return loaded


def tokenize(folder: Path, batch: list[dict[str, str]]) -> Any:
    encoded = tokenizer(folder).encode_batch([record["text"] for record in batch])
    return numpy.array([each.ids for each in encoded])


def serve() -> None:
    """Prints its port, and answers each request with 4 kB after a delay."""
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: 4096\r\n\r\n" + bytes(4096)

    class Slow(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            if data.endswith(b"\r\n\r\n"):
                loop.call_later(LATENCY_S, self.transport.write, answer)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(loop.create_server(Slow, "127.0.0.1", 0, backlog=1024))
    print(server.sockets[0].getsockname()[1], flush=True)
    loop.run_forever()


_own = threading.local()


def fetch(port: int, number: int) -> Any:
    if getattr(_own, "pid", None) != os.getpid():
        _own.pid = os.getpid()
        _own.connection = http.client.HTTPConnection("127.0.0.1", port)
    _own.connection.request("GET", f"/{number}")
    return numpy.frombuffer(bytearray(_own.connection.getresponse().read()), "uint8")
