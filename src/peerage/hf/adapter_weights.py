"""The weights of a peft adapter that was saved with a graft, which no loader may read without that graft.

peft parses `adapter_config.json` before it looks at the model, so a value there cannot reject only a model
without a graft. The weights are read by a method that a grafted model overrides. They are therefore moved to
another file, and replaced by a placeholder that safetensors rejects, quoting its invalid dtype.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peerage.runs.directories import ADAPTER_CONFIG_NAME
from peerage.utils.files import write_atomically

ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
GRAFTED_ADAPTER_WEIGHTS_NAME = "graft_adapter.safetensors"

_LOAD_ERROR_MESSAGE = (
    "this adapter needs its peerage experts: install peerage, import peerage.hf, and open it with "
    "AutoModelForCausalLM, AutoPeftModelForCausalLM or PeftModel.from_pretrained"
)
_HEADER_LENGTH_BYTES = 8
_HEADER_PREFIX = b'{"peerage_graft": '


def is_placeholder(path: Path) -> bool:
    with path.open("rb") as file:
        return _has_placeholder_header(file.read(_HEADER_LENGTH_BYTES + len(_HEADER_PREFIX)))


def _has_placeholder_header(content: bytes) -> bool:
    return content.startswith(_HEADER_PREFIX, _HEADER_LENGTH_BYTES)


def replace_weights_with_placeholder(directory: Path) -> None:
    path = directory / ADAPTER_WEIGHTS_NAME
    # Unlike a rename, copying the checked bytes cannot overwrite the weights with another rank's placeholder.
    if not path.exists() or _has_placeholder_header(weights := path.read_bytes()):
        return
    entry = {"dtype": _LOAD_ERROR_MESSAGE, "shape": [0], "data_offsets": [0, 0]}
    header = _HEADER_PREFIX + json.dumps(entry).encode() + b"}"
    placeholder = len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header
    for target, content in (directory / GRAFTED_ADAPTER_WEIGHTS_NAME, weights), (path, placeholder):
        with write_atomically(target) as temporary_path:
            temporary_path.write_bytes(content)


@contextmanager
def stage_standard_adapter(config_path: Path, weights_path: Path) -> Iterator[str]:
    """Yield a temporary directory with the adapter's two files under peft's names."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        shutil.copyfile(config_path, Path(directory, ADAPTER_CONFIG_NAME))
        shutil.copyfile(weights_path, Path(directory, ADAPTER_WEIGHTS_NAME))
        yield directory
