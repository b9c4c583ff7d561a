import runpy
from pathlib import Path

import torch

PATH = str(Path(__file__).parents[3] / "examples/image_loader.py")


def test_it_trains_on_every_generated_image_and_reports_the_workers_stages(python):
    result = python(
        f"import subprocess, sys; subprocess.run([sys.executable, {PATH!r}], check=True)"
    )
    assert "Trained on 1,024 images" in result.stdout
    assert "Mapper(decode)" in result.stdout


def test_its_functions_can_be_reused(tmp_path):
    example = runpy.run_path(PATH)
    example["write_shards"](tmp_path, shards=2, samples=5, side=40)
    ((images, labels),) = example["build"](tmp_path)
    assert (images.shape, images.dtype) == ((10, 3, 64, 64), torch.uint8)
    assert labels[images.float().mean((1, 2, 3)).argsort()].tolist() == list(range(10))
