import os

import pytest
import view_samples as samples

import export

pytestmark = pytest.mark.parametrize(
    "write", [export.to_html, export.to_chrome_trace, export.to_folded]
)


def test_a_missing_folder_raises_and_the_export_can_be_repeated(write, tmp_path):
    missing = tmp_path / "missing" / "view"
    with pytest.raises(FileNotFoundError) as raised:
        write(samples.threads(), missing)
    assert raised.value.filename == str(missing)
    assert os.listdir(tmp_path) == []
    assert write(samples.threads(), str(tmp_path / "view")) == tmp_path / "view"
    first = (tmp_path / "view").read_bytes()
    assert write(samples.threads(), tmp_path / "view").read_bytes() == first != b""


def test_a_failure_midway_leaves_the_old_file(write, tmp_path):
    def fail(batch):
        yield batch
        raise OSError("the disk is gone")

    (path := tmp_path / "view").write_text("old")
    with pytest.raises(OSError, match="the disk is gone"):
        write(samples.rewritten(samples.threads(), fail), path)
    assert os.listdir(tmp_path) == ["view"]
    assert path.read_text() == "old"


def test_only_a_profile_is_taken(write, tmp_path):
    with pytest.raises(TypeError, match="prof must be a Profile, not str"):
        write("run", tmp_path / "view")
