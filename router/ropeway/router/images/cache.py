"""Keeps resized images, so that each turn of a conversation does not decode them again."""

from collections import Counter, OrderedDict
from collections.abc import Hashable

from ropeway.protos.images import MAX_PIXEL_BYTES
from ropeway.router.images.resizing import ResizedImage


class ImageCache:
    """Tenants share no entry, or one could tell from the time taken what another has sent.

    One tenant may keep as much as one request can have, so that a conversation never evicts its own images. When the
    whole is full, the tenant that has the most loses its least recently used.
    """

    def __init__(self, tenant_bytes: int = MAX_PIXEL_BYTES, total_bytes: int = 2 * MAX_PIXEL_BYTES) -> None:
        self._tenant_bytes = tenant_bytes
        self._total_bytes = total_bytes
        self._images: dict[str, OrderedDict[Hashable, ResizedImage]] = {}
        self._used: Counter[str] = Counter()

    def get(self, tenant: str, key: Hashable) -> ResizedImage | None:
        images = self._images.get(tenant)
        if not images or key not in images:
            return None
        images.move_to_end(key)
        return images[key]

    def put(self, tenant: str, key: Hashable, image: ResizedImage) -> None:
        images = self._images.setdefault(tenant, OrderedDict())
        if key in images:
            return
        images[key] = image
        self._used[tenant] += image.pixel_bytes
        while self._used[tenant] > self._tenant_bytes:
            self._evict(tenant)
        while self._used.total() > self._total_bytes:
            self._evict(self._used.most_common(1)[0][0])

    def _evict(self, tenant: str) -> None:
        _, image = self._images[tenant].popitem(last=False)
        self._used[tenant] -= image.pixel_bytes
        if not self._images[tenant]:
            del self._images[tenant], self._used[tenant]
