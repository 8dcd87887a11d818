"""Internal: reads an image's URL as OpenAI's APIs give it, for the client and the router alike."""

import binascii

from ropeway.protos import inference_pb2 as api

_MAX_HEADER_CHARACTERS = 256


def image_at(url: str) -> api.Image:
    """Return the file in a data URL, or else the address. A ValueError's words follow the name of what holds it."""
    if url[:8].lower().startswith(("http://", "https://")):
        return api.Image(url=url)
    header, comma, _ = url[:_MAX_HEADER_CHARACTERS].lower().partition(",")
    if not (comma and header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("is neither a data URL, which starts like data:image/png;base64, nor an http or https one")
    if kind := next((each for each in ("audio", "video") if header.startswith(f"data:{each}/")), None):
        raise ValueError(f"holds {kind}, which is not supported")
    return image_in(url[url.index(",") + 1 :])


def image_in(base64: str) -> api.Image:
    """Line breaks, lost padding and the alphabet for URLs are all accepted, as some encoders write them."""
    try:
        return api.Image(data=binascii.a2b_base64(base64.replace("-", "+").replace("_", "/") + "=="))
    except ValueError:
        raise ValueError("is not valid base64") from None
