"""What a profile records."""

from typing import Any, NamedTuple

DEFAULT_MAX_BYTES = 256 << 20


class Options(NamedTuple):
    mode: str = "trace"
    threads: str = "all"
    max_bytes: int | None = DEFAULT_MAX_BYTES
    record_shapes: bool = False
    with_stack: bool = False
    profile_memory: bool = False
    with_lines: bool = False
    with_torch: bool = False
    use_cuda: bool = False
    show_in_torch: bool = False
    check_gpu: bool = True
    sample_lines: bool = True

    def checked(self) -> "Options":
        _check_choice("mode", self.mode, ("trace", "summary"))
        _check_choice("threads", self.threads, ("all", "current"))
        if self.max_bytes is not None:
            if isinstance(self.max_bytes, bool) or not isinstance(self.max_bytes, int):
                raise TypeError(f"max_bytes must be an int or None, not {self.max_bytes!r}")
            if self.max_bytes <= 0:
                raise ValueError(f"max_bytes must be positive or None, not {self.max_bytes}")
        return self


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
