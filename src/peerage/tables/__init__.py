"""Embedding tables that store the experts' weights."""

from peerage.tables.offloaded import offload_tables
from peerage.tables.quantized import QuantizedTable, quantize
from peerage.tables.table import (
    Table,
    get_named_tables,
    get_table_weights,
    replace_tables,
    split_parameters,
)

__all__ = [
    "QuantizedTable",
    "Table",
    "get_named_tables",
    "get_table_weights",
    "offload_tables",
    "quantize",
    "replace_tables",
    "split_parameters",
]
