"""The router, and the layers built from routers and tables."""

from peerage.layers.activations import Tilt
from peerage.layers.attention import KVCache
from peerage.layers.chunked import ChunkedPEER
from peerage.layers.expert_scaling import scale_experts
from peerage.layers.lora import PEERLora
from peerage.layers.ngram import NgramExperts
from peerage.layers.ngram_router import NgramRouter
from peerage.layers.peer import PEER
from peerage.layers.pk import PK
from peerage.layers.pk_attention import PKAttention
from peerage.layers.pkm import PKM
from peerage.layers.route_recording import RouteRecord, record_routes
from peerage.layers.router import Route, Router
from peerage.layers.routing_statistics import RoutingStats, routing_stats

__all__ = [
    "PEER",
    "PK",
    "PKM",
    "ChunkedPEER",
    "KVCache",
    "NgramExperts",
    "NgramRouter",
    "PEERLora",
    "PKAttention",
    "Route",
    "RouteRecord",
    "Router",
    "RoutingStats",
    "Tilt",
    "record_routes",
    "routing_stats",
    "scale_experts",
]
