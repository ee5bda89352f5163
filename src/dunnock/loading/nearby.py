"""Whether a config has appeared or changed near a model whose settings were partly assumed."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from dunnock.errors import DunnockError
from dunnock.files import read_bytes

# Not every script and JSON file: editing a sampler or writing a log should cost no capture.
_CONFIG = re.compile(
    r".*\.(ya?ml|toml)|.*(conf|cfg|param|args|opts|options|settings).*\.(json|py)", re.IGNORECASE
)
_LARGEST = 200_000  # bytes


def configs_digest(folders: Iterable[str | Path]) -> str:
    import xxhash

    digest = xxhash.xxh3_128()
    for folder in map(Path, folders):
        is_of_configs = folder.name.startswith("conf")
        for path in sorted(folder.glob("*.*")):
            if _CONFIG.fullmatch(f"conf{path.name}" if is_of_configs else path.name):
                with contextlib.suppress(OSError, DunnockError):
                    if path.is_file() and path.stat().st_size < _LARGEST:
                        digest.update(bytes(path) + read_bytes(path))
    return digest.hexdigest()
