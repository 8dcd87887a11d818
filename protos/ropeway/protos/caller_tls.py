"""Internal: a caller's TLS files, for gRPC and for HTTP."""

import os
import ssl
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeAlias

import grpc

File: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class CallerTls:
    for_grpc: grpc.ChannelCredentials
    for_http: ssl.SSLContext


def read_caller_tls(ca_cert: File | None, cert: File | None, key: File | None) -> CallerTls:
    """Raises OSError or ValueError. gRPC would report a bad file only as a failure to connect, but ssl says why."""

    def no_password() -> NoReturn:
        raise ValueError(f"{key} must not be encrypted")

    if bool(cert) != bool(key):
        raise ValueError("a client certificate and its key go together")
    roots, private_key, chain = (
        Path(each).read_bytes().removeprefix(BOM_UTF8) if each else None for each in (ca_cert, key, cert)
    )
    try:
        context = ssl.create_default_context(cafile=ca_cert or None)
    except ssl.SSLError:
        raise ValueError(f"{ca_cert} must hold certificates in PEM") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError:
        raise ValueError(f"{cert} and {key} must be a certificate and its private key, in PEM") from None
    return CallerTls(grpc.ssl_channel_credentials(roots, private_key, chain), context)
