"""Store the features of encoded images, for later forward passes or engine runs."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from interp.backbones.base import Backbone
from interp.backbones.prompts import ProcessedImage
from interp.utils.spill_file import SpillFile
from interp.utils.tensor_files import compute_tensor_checksum

MAX_CACHE_BYTES = 256 << 20
EncodeImages = Callable[[Sequence[ProcessedImage]], None]


class FeatureCache:
    """The features of the most recently used images, by encoder input and vision edits.

    Args:
        max_bytes: The maximum size of the features in memory.
        spill_file: Receives the evicted features. With None, they are discarded.
    """

    def __init__(self, max_bytes: int, spill_file: SpillFile | None = None) -> None:
        self.max_bytes, self._spill_file = max_bytes, spill_file
        self._features: OrderedDict[Hashable, Tensor] = OrderedDict()

    @property
    def byte_count(self) -> int:
        """The size of the features in memory."""
        return sum(features.nbytes for features in self._features.values())

    def clear(self) -> None:
        """Free the features in memory."""
        self._features.clear()

    def encode(self, images: Iterable[ProcessedImage], encode_images: EncodeImages) -> None:
        """Set the features of `images`, and call `encode_images` for those that are not stored."""
        if not (pending := [image for image in images if image.features is None]):
            return
        self._load_or_encode([image.source for image in pending if image.source], encode_images)
        self._load_or_encode(pending, encode_images)
        byte_count = self.byte_count
        while byte_count > self.max_bytes:
            key, features = self._features.popitem(last=False)
            byte_count -= features.nbytes
            if self._spill_file:
                self._spill_file.write_tensor(key, features)

    def _load_or_encode(
        self, images: Sequence[ProcessedImage], encode_images: EncodeImages
    ) -> None:
        groups = defaultdict(list)
        for image in dict.fromkeys(images):
            if image.features is None:
                groups[_compute_key(image)].append(image)
        for key in groups:
            if key not in self._features and self._spill_file and key in self._spill_file:
                self._features[key] = self._spill_file.read_tensor(key)
        encode_images([group[0] for key, group in groups.items() if key not in self._features])
        for key, group in groups.items():
            if (features := group[0].features) is not None:
                self._features[key] = features.clone()  # A view would keep its batch alive.
            self._features.move_to_end(key)
            for image in group:
                image.features, image.inputs = self._features[key], None


_SHARED_CACHE: ContextVar[tuple[Backbone, FeatureCache] | None] = ContextVar(
    "shared_feature_cache", default=None
)


def get_shared_cache(backbone: Backbone) -> FeatureCache | None:
    """Return the cache of the enclosing `share_image_features` context for `backbone`, if any."""
    entry = _SHARED_CACHE.get()
    return entry[1] if entry and entry[0] is backbone else None


@contextmanager
def share_image_features(backbone: Backbone, cache: FeatureCache | None = None) -> Iterator[None]:
    """Have the engine runs within the context share one cache. No weight may change there.

    Args:
        backbone: The model.
        cache: By default, that of the enclosing context, or else a new one.
    """
    token = _SHARED_CACHE.set((backbone, cache or _get_or_create_cache(backbone)))
    try:
        yield
    finally:
        _SHARED_CACHE.reset(token)


def iter_with_shared_features[Item](backbone: Backbone, items: Generator[Item]) -> Generator[Item]:
    """Advance `items` within `share_image_features`, which is not active while the caller runs."""
    cache = _get_or_create_cache(backbone)
    with closing(items):
        while True:
            with share_image_features(backbone, cache):
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item


def _get_or_create_cache(backbone: Backbone) -> FeatureCache:
    return get_shared_cache(backbone) or FeatureCache(MAX_CACHE_BYTES, SpillFile())


def _compute_key(image: ProcessedImage) -> Hashable:
    """Describe the vision edits and the encoder's inputs, which depend on the processor too."""
    source: Any = image.source
    tensors = {**image.inputs, "source": source.features} if source else image.inputs
    checksums = [(name, compute_tensor_checksum(tensor)) for name, tensor in tensors.items()]
    vision_key = image.condition.vision_key  # An edit may select an image by its index.
    return vision_key, image.index if vision_key else None, *checksums
