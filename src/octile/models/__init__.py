"""Real models in 8 bits: transformers supplies configs, weights and tokenizers, and Octile's operations do the rest."""

from octile.models._decoder import Decoder
from octile.models._encoder import Encoder
from octile.models._linear import Linear
from octile.models._swap import swap_linears

__all__ = ["Decoder", "Encoder", "Linear", "swap_linears"]
