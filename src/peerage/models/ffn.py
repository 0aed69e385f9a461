"""The feed-forward layers of a transformer block."""

from typing import Any

from torch import Tensor, nn

from peerage.layers import PEER, PKM, PEERLora
from peerage.layers.base import ProductKeyLayer
from peerage.models.backbone import Backbone
from peerage.utils.arguments import rename_arguments


class MLP(nn.Module):
    def __init__(self, dim: int, intermediate_size: int, backbone: Backbone, **factory_kwargs: Any) -> None:
        super().__init__()
        self.proj_in = backbone.build_input_projection(dim, intermediate_size, **factory_kwargs)
        self.proj_out = backbone.build_output_projection(intermediate_size, dim, **factory_kwargs)
        self.activation = backbone.activation

    def forward(self, x: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return self.proj_out(self.activation(self.proj_in(x)))


PRODUCT_KEY_LAYERS: dict[str, type[ProductKeyLayer]] = {"peer": PEER, "lora": PEERLora, "pkm": PKM}


def build_product_key_layer(layer_type: str, dim: int, **options: Any) -> ProductKeyLayer:
    """Build `PRODUCT_KEY_LAYERS[layer_type]` from `options`, which may use the argument names of `PEER`."""
    layer_class: Any = PRODUCT_KEY_LAYERS[layer_type]
    names = layer_class.ROUTER_ARGUMENT_NAMES
    with rename_arguments({names[name]: name for name in names.keys() & options.keys()}):
        return layer_class(dim, **{names.get(name, name): value for name, value in options.items()})
