"""Authenticates callers, and reloads the files of keys, certificates and tenants when they change."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from ropeway.protos.errors import StartupError
from ropeway.router.auth.api_keys import digest, read_api_keys
from ropeway.router.auth.callers import Headers, tenant_of
from ropeway.router.auth.tenants import Tenants
from ropeway.router.auth.tenants_file import check_model_names, parse_tenants
from ropeway.router.auth.tls import watch_certificates
from ropeway.router.errors import Unauthenticated
from ropeway.router.settings import RouterSettings, SecuritySettings
from ropeway.security.curve import watch_curve_keys
from ropeway.security.exposure import is_local
from ropeway.security.watched import POLL_SECONDS, Watched
from ropeway.telemetry.metrics import Page


class Access:
    def __init__(self, router: RouterSettings, settings: SecuritySettings) -> None:
        _check(router.host, settings)
        self.mutual = settings.tls_client_ca is not None
        self.certificates = None
        if settings.tls_cert and settings.tls_key:
            self.certificates = watch_certificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        self.curve = watch_curve_keys(settings.curve_keys, "router") if settings.curve_keys else None
        keys = settings.api_keys
        self._keys = Watched("api-keys", [keys], partial(read_api_keys, keys)) if keys else None
        self._model_names: Collection[str] | None = None
        tenants = router.tenants
        self._tenants = Watched("tenants", [tenants], partial(self._read_tenants, tenants)) if tenants else None
        files: list[Watched[Any] | None] = [self.certificates, self.curve, self._keys, self._tenants]
        self._files = [file for file in files if file is not None]

    @property
    def tenants(self) -> Tenants:
        return self._tenants.value if self._tenants else Tenants()

    @property
    def authenticates(self) -> bool:
        """Whether callers need an API key or a client certificate."""
        return self.mutual or self._keys is not None

    def set_model_names(self, names: Collection[str]) -> None:
        """Refuse a tenants file that names any other model, now and whenever it is reloaded."""
        self._model_names = names
        if self._tenants:
            self._tenants.load()

    def tenant_of(self, headers: Headers, certified: bool = True) -> str:
        """Authenticate a caller, and return its tenant.

        Under mutual TLS, gRPC's handshake demands a client certificate. HTTP's cannot, because probes share its port,
        so the HTTP front end says in `certified` whether it saw one.
        """
        if self.mutual and not certified:
            raise Unauthenticated("this server needs a client certificate")
        keys = self._keys
        if keys is None:
            return tenant_of(headers)
        return tenant_of(headers, lambda key: keys.value.get(digest(key)))

    def is_listed(self, tenant: str) -> bool:
        """Return whether the name comes from the operator's files, and not just from a caller's header."""
        return self._keys is not None or tenant in self.tenants.named

    async def watch(self, on_tenants: Callable[[Tenants], None]) -> None:
        """Reload each file when it changes, and pass new tenants to `on_tenants`."""
        while self._files:
            await asyncio.sleep(POLL_SECONDS)
            changed = await asyncio.to_thread(lambda: [file for file in self._files if file.poll()])
            if self._tenants in changed:
                on_tenants(self.tenants)

    def write(self, page: Page) -> None:
        for file in self._files:
            file.write(page)
        if self.certificates:
            expires = self.certificates.value.expires.timestamp()
            page.gauge("tls_certificate_expiry_timestamp_seconds", "When the certificate in use expires.", expires)

    def _read_tenants(self, path: Path) -> Tenants:
        tenants = parse_tenants(path)
        if self._model_names is not None:
            check_model_names(tenants, self._model_names)
        return tenants


def _check(host: str, settings: SecuritySettings) -> None:
    """Refuse TLS flags that are incomplete, and an unprotected router that other hosts could reach."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise StartupError("--tls-cert and --tls-key go together")
    if settings.tls_client_ca and not settings.tls_cert:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
    protected = settings.tls_cert and (settings.api_keys or settings.tls_client_ca)
    if not (protected or settings.insecure or is_local(host)):
        raise StartupError(
            f"--host is {host}, which others may reach. Give --tls-cert and --tls-key, with --api-keys or "
            "--tls-client-ca; or --insecure, on a trusted network"
        )
