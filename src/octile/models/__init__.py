"""Real models in 16, 8 and 4 bits: transformers supplies configs, weights and tokenizers, and Octile the layers."""

from octile.models._decoder import Decoder
from octile.models._encoder import Encoder
from octile.models._linear import Linear
from octile.models._load import load
from octile.models._swap import swap_linears

__all__ = ["Decoder", "Encoder", "Linear", "load", "swap_linears"]
