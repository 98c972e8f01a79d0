"""Classify paths: an installed library's, the machine's, or the user's."""

import os
import re
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_STANDARD_LIBRARY = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]
_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
_VIRTUAL_FILE_SYSTEMS = ("/proc", "/sys", "/dev")
_SYSTEM_DIRECTORIES = ("/etc", "/usr", "/lib", "/var/cache", "/run", "/System", "/Library")
_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
_CREDENTIAL_NAME = re.compile(
    r"(?<![a-z])(token(?![-_](ids?|map|list|emb))|secrets?|credentials?|password|api_?key|netrc|pem)(?![a-z])",
    re.IGNORECASE,
)
_TEXT_SUFFIXES = ("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".env", ".pem")
_MACHINE_VARIABLE = re.compile(
    r"(CUDA|NVIDIA|NCCL|SLURM|PBS|LSB|SGE|OMPI|PMI|OMP|MKL|TORCH|PYTORCH|PYTHON|HF|WANDB|DASK|XDG|LC|LD|SSH|CONDA).*"
    r"|.*(RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|JOB_?ID|HOST|HOSTNAME|PROXY|_KEY)"
    r"|PATH|USER|USERNAME|LOGNAME|LANG|SHELL|TERM|COLUMNS|LINES|DISPLAY|NO_COLOR|CI",
    re.IGNORECASE,
)


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Return `path` absolute and normalized. Symbolic links are kept, except where `..` follows one."""
    parts = Path(path).parts
    if ".." in parts:
        prefix_length = len(parts) - parts[::-1].index("..")
        return Path(*parts[:prefix_length]).resolve().joinpath(*parts[prefix_length:])
    return Path(path).absolute()


def format_path(path: Path) -> str:
    """Return the absolute `path` relative to the working directory if it lies there, else unchanged."""
    return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


@cache
def is_library_path(path: Path) -> bool:
    """Return whether the absolute `path` belongs to Python, an installed package or a model hub's cache."""
    if path.is_relative_to("/dev/shm"):  # a RAM disk, on which clusters stage files
        return False
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    roots = [
        _PACKAGE,
        *_STANDARD_LIBRARY,
        *map(Path, _VIRTUAL_FILE_SYSTEMS),
        Path(os.environ.get("TORCH_HOME", cache_directory / "torch"), "hub").expanduser(),
        Path(os.environ.get("HF_HOME", cache_directory / "huggingface"), "modules").expanduser(),
        *(Path(entry) for entry in sys.path if _has_installed_packages(entry)),
    ]
    return any(part in _INSTALL_DIRECTORY_NAMES or part.startswith("models--") for part in path.parts) or any(
        path.is_relative_to(root) for root in roots
    )


@cache
def _has_installed_packages(entry: str) -> bool:
    """Detect the target of `pip install --target` among the entries of `sys.path`."""
    directory = Path(entry)
    return directory.is_absolute() and not _contains_project(directory) and any(directory.glob("*.dist-info"))


def is_machine_path(path: Path) -> bool:
    """Return whether the absolute `path` lies where libraries keep settings, caches and credentials."""
    home = Path.home()
    roots = [
        *map(Path, _SYSTEM_DIRECTORIES),
        *(make_absolute(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)),
        *(
            parent
            for parent in (path, *path.parents)
            if parent.parent == home and parent.name.startswith(".")
        ),
        *(parent for parent in path.parents if parent.name.startswith("torchinductor_")),
    ]
    return any(path.is_relative_to(root) and not _contains_project(root) for root in roots)


def is_credential_path(path: Path) -> bool:
    """Return whether `path` is named like a text file of credentials, which no key or copy may include."""
    return path.suffix in _TEXT_SUFFIXES and bool(
        _CREDENTIAL_NAME.search(path.name) or path.name == "stored_tokens"
    )


def is_hidden_path(path: Path) -> bool:
    """Return whether `path` is hidden, or lies in a hidden directory that does not hold the project."""
    return any(entry.name.startswith(".") and not _contains_project(entry) for entry in (path, *path.parents))


def is_setting_variable(name: str) -> bool:
    """Return whether the environment variable `name` may configure a detector, rather than the machine."""
    return not _MACHINE_VARIABLE.fullmatch(name) and not _CREDENTIAL_NAME.search(name)


def is_temporary_path(path: Path) -> bool:
    return path.is_relative_to(tempfile.gettempdir()) and not path.is_relative_to(Path.cwd())


def _contains_project(directory: Path) -> bool:
    return Path.cwd().is_relative_to(directory)
