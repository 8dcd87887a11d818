"""`Decoder`, under the name of the family that it runs by default."""

from ropeway.worker.models.decoder import Decoder

Llama = Decoder
