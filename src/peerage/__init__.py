"""PEER layers for PyTorch: a million single-neuron experts at about the compute cost of a dense FFN."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from peerage.distributed.table import shard
    from peerage.interop import from_haiku, from_peer_pytorch
    from peerage.layers import (
        PEER,
        PK,
        PKM,
        ChunkedPEER,
        KVCache,
        NgramExperts,
        NgramRouter,
        PEERLora,
        PKAttention,
        Router,
        Tilt,
        record_routes,
        routing_stats,
        scale_experts,
    )
    from peerage.loading import load
    from peerage.models import LanguageModel, Transformer
    from peerage.ops import use_backend
    from peerage.optim import RowAdamW, create_optimizer
    from peerage.tables import Table, offload_tables, quantize, split_parameters
    from peerage.training.finetuning import finetune

__all__ = [
    "PEER",
    "PK",
    "PKM",
    "ChunkedPEER",
    "KVCache",
    "LanguageModel",
    "NgramExperts",
    "NgramRouter",
    "PEERLora",
    "PKAttention",
    "Router",
    "RowAdamW",
    "Table",
    "Tilt",
    "Transformer",
    "create_optimizer",
    "finetune",
    "from_haiku",
    "from_peer_pytorch",
    "load",
    "offload_tables",
    "quantize",
    "record_routes",
    "routing_stats",
    "scale_experts",
    "shard",
    "split_parameters",
    "use_backend",
]

# Exports are imported lazily, so that `peerage --help` imports no PyTorch and a layer imports no tokenizer.
# A name that is not listed here is defined in `layers`.
_EXPORT_MODULES = {
    "from_haiku": "interop",
    "from_peer_pytorch": "interop",
    "LanguageModel": "models",
    "Transformer": "models",
    "use_backend": "ops",
    "RowAdamW": "optim",
    "create_optimizer": "optim",
    "shard": "distributed.table",
    "Table": "tables",
    "offload_tables": "tables",
    "quantize": "tables",
    "split_parameters": "tables",
    "finetune": "training.finetuning",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'peerage' has no attribute {name!r}")
    module = importlib.import_module(f"peerage.{_EXPORT_MODULES.get(name, 'layers')}")
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
