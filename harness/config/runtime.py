"""Runtime settings: devices, scheduler, compilation and trackers. They are never hashed into a job key."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal, get_args

from harness.errors import HarnessError, format_suggestion

CompileMode = Literal["auto", "always", "never"]
TRACKERS = ("tensorboard", "wandb")  # each is also the name of its package, and of its directory in runs/

_ADDRESS = re.compile(r"((?!inproc)[a-z]+://)?[^\s/]+:(?P<port>\d{1,5})")


@dataclass(frozen=True)
class RuntimeConfig:
    """`device` is as `--device` takes it. `scheduler` is the address of a Dask cluster.

    `workers` is the number of threads that load one job's training images.
    """

    device: str | None = None
    scheduler: str | None = None
    deterministic: bool = False
    compile: CompileMode = "auto"
    trackers: tuple[str, ...] = ()
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.compile not in (modes := get_args(CompileMode)):
            raise HarnessError(
                f"unknown compile mode '{self.compile}'; {format_suggestion(str(self.compile), modes)}"
            )
        if len(self.device_names) > 1:
            self._validate_devices()
        if self.scheduler is not None:
            self._validate_scheduler(self.scheduler)
        if self.workers is not None and (type(self.workers) is not int or self.workers < 1):
            raise HarnessError(f"workers should be a whole number of at least 1, not {self.workers!r}")
        for name in self.trackers:
            if name not in TRACKERS:
                raise HarnessError(f"unknown tracker '{name}'; {format_suggestion(name, TRACKERS)}")
            if not (spec := find_spec(name)) or not spec.origin:  # a directory of logs has no origin
                raise HarnessError(
                    f"--tracker needs {name}; install it with: pip install 'forgery-harness[{name}]'"
                )

    @property
    def device_names(self) -> list[str]:
        """The device names in `device`; empty for `all`."""
        if self.device in (None, "all"):
            return []
        return [name.strip() for name in str(self.device).split(",")]

    @property
    def is_multi_device(self) -> bool:
        """Whether several local devices are requested. `all` may still resolve to one."""
        return self.device == "all" or len(self.device_names) > 1

    def _validate_devices(self) -> None:
        names = ["cuda:0" if name == "cuda" else name for name in self.device_names]
        if not all(re.fullmatch(r"cpu|mps|cuda:\d+", name) for name in names):
            raise HarnessError(f"'{self.device}' is not a list of devices; write one as cuda:0,cuda:1")
        if duplicates := [name for name in names if name != "cpu" and names.count(name) > 1]:
            raise HarnessError(f"'{self.device}' has {duplicates[0]} twice; it runs one job, so name it once")
        if len({name.partition(":")[0] for name in names}) > 1:
            raise HarnessError(
                f"'{self.device}' mixes device types, which differ in precision; list devices of one kind"
            )

    def _validate_scheduler(self, address: str) -> None:
        if not (match := _ADDRESS.fullmatch(str(address))) or int(match["port"]) >= 2**16:
            raise HarnessError(f"'{address}' is not a scheduler address; write one as tcp://HOST:PORT")
        if self.is_multi_device:
            raise HarnessError(
                f"each of a scheduler's workers uses one device, not '{self.device}'; "
                "start a worker for each GPU, and name one device or none"
            )
