"""What the published programs share. Each imports it first. It knows nothing of the profiler."""

import hashlib
import io
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("PUBLISHED_DATA") or Path(tempfile.gettempdir(), "pipespan-published"))
CACHE.mkdir(parents=True, exist_ok=True)

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES="",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    NO_GCE_CHECK="true",
    WANDB_MODE="disabled",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=str(CACHE),
    YOLO_OFFLINE="true",
    # One thread for each library.
    MKL_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    OPENCV_FOR_THREADS_NUM="1",
    TOKENIZERS_PARALLELISM="false",
    XLA_FLAGS="--xla_cpu_multi_thread_eigen=false",
    # Compiling the first step would otherwise be a large part of so short a loop.
    JAX_COMPILATION_CACHE_DIR=str(CACHE / "jax"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    JAX_PLATFORMS="cpu",
)

import numpy as np  # noqa: E402  (it reads the number of threads as it is imported)


def data(name: str, write: Callable[[Path], object]) -> Path:
    """A folder that `write` has filled. It is made once, and kept for later runs."""
    folder, done = CACHE / name, CACHE / f"{name}.done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)
        done.touch()
    return folder


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)


def result(arrays: Iterable[Any]) -> None:
    """Prints the program's last line, a digest of its weights or outputs."""
    digest = hashlib.sha256()
    for array in arrays:
        values = np.asarray(array.detach() if hasattr(array, "detach") else array)
        if not np.isfinite(values).all():
            sys.exit("The result is not finite, so its digest would hide a difference.")
        digest.update(values.tobytes())
    print(f"\nRESULT {digest.hexdigest()[:16]}", flush=True)


def jpeg(number: int, width: int = 640, height: int = 480) -> bytes:
    """Smooth colours with some grain, which decode at about the speed of a photograph."""
    from PIL import Image

    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(20, 235, (12, 16, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height))) + rng.integers(-12, 12, (height, width, 3))
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=88)
    return file.getvalue()


def photos() -> Path:
    """512 JPEG files, in a folder for each of four classes."""

    def write(folder: Path) -> None:
        for number in range(512):
            (folder / str(number % 4)).mkdir(exist_ok=True)
            (folder / str(number % 4) / f"{number:03}.jpg").write_bytes(jpeg(number))

    return data("photos", write)


def texts(count: int, words: int, seed: int = 0) -> list[str]:
    """Made-up words with Zipf's frequencies, from half of `words` to all of them in each text."""
    spell, rng = random.Random(0), random.Random(seed)
    lexicon = ["".join(spell.choices("etaoinshrdlucm", k=spell.randint(2, 9))) for _ in range(5000)]
    weights = np.cumsum(1 / np.arange(1, 5001)).tolist()
    return [
        " ".join(rng.choices(lexicon, cum_weights=weights, k=rng.randint(words // 2, words)))
        for _ in range(count)
    ]


def tiny_bert() -> Path:
    """A randomly initialised BERT of one layer, with its tokenizer."""

    def write(folder: Path) -> None:
        from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

        letters = list("etaoinshrdlucm")
        words = sorted({word for text in texts(40, 100) for word in text.split()})
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *words]
        tokens += [f"##{letter}" for letter in letters]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        BertTokenizer(vocab=vocabulary, model_max_length=64).save_pretrained(folder)
        seed()
        config = BertConfig(
            vocab_size=len(tokens),
            hidden_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=128,
            max_position_embeddings=64,
        )
        BertForSequenceClassification(config).save_pretrained(folder)

    return data("tiny_bert", write)
