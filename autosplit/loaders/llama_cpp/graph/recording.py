"""Writing down a layer's operations, in the order in which ggml runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from autosplit.hardware.machine import Capability
from autosplit.loaders.llama_cpp.pool import WeightProduct, product_bytes
from autosplit.loaders.llama_cpp.weights import padded_bytes
from autosplit.profiler.model.modules import Module
from autosplit.profiler.sources.safetensors import Tensor as StoredTensor


class Where(str, Enum):
    """A device, as seen from the card whose buffer is being sized."""

    HERE = "this card"
    ELSEWHERE = "another card"
    RAM = "system RAM"

    __hash__ = str.__hash__  # Enum's is slow, and places are the keys of many lookups


class Size(NamedTuple):
    """In bytes. Keeping the context out of it lets one recording serve every context."""

    fixed: int = 0
    per_cell: int = 0  # for each token that a full layer's cache holds

    def times(self, factor: int) -> Size:
        return Size(self.fixed * factor, self.per_cell * factor)

    def plus(self, other: Size) -> Size:
        return Size(self.fixed + other.fixed, self.per_cell + other.per_cell)

    def at(self, cells: int) -> int:
        return self.fixed + self.per_cell * cells


NOTHING = Size()


class Ubatch(NamedTuple):
    """Everything but the context that decides the sizes in a graph."""

    tokens: int
    outputs: int  # tokens that get logits
    sequences: int
    streams: int  # separate caches
    snapshots: int  # copies of a recurrent state, so that drafted tokens can be taken back
    sliding_cells: int  # tokens in a sliding layer's cache, or 0 if it has as many as a full one
    cache_types: tuple[str, str]  # of the keys and the values
    flash: bool
    pipelined: bool
    is_image: bool  # it brings embeddings from a projector, and no tokens
    capability: Capability
    # With -sm tensor all cards act as one "meta" device. It has no `graph_optimize`, which keeps the tensors of fused
    # kernels alive, and no `offload_op`, so weights in system RAM are multiplied there.
    on_meta_device: bool = False
    is_remote: bool = False  # the card is an RPC server's, whose backend has no `graph_optimize` either

    @property
    def is_optimized(self) -> bool:
        return not (self.on_meta_device or self.is_remote)

    def cells(self, window: int) -> Size:
        return Size(self.sliding_cells) if window and self.sliding_cells else Size(per_cell=1)


class Place(NamedTuple):
    """Where a layer and the things that it reads are."""

    layer: Where  # its cache, and its weights but those that are `moved`
    moved: tuple[tuple[str, Where], ...]  # by their names within the layer
    previous: Where  # the device that ran the operation before this layer's first
    next_layer: Where | None  # only where this layer reads the next one's history
    has_history: bool  # the layer before has read this one's history
    first_layer: Where  # the device that ran the model's first layer
    shared_cache: Where  # the cache that it reads, if it has none of its own
    offloads_to: Where  # the first card, which runs prompts through the weights that are in system RAM
    pins_norms: bool  # with -ngl at all layers, `graph_get_cb` holds the norms to the layer's device


class Tensor:
    __slots__ = ("base", "home", "is_weight", "shared_as", "size")

    def __init__(self, size: Size, home: Where | None = None, base: Tensor | None = None) -> None:
        self.size = size
        self.home = home  # the scheduler finds that of an operation's output
        self.base: Tensor = base or self  # another tensor, if this one is a view
        self.is_weight = False
        self.shared_as: str | None = None  # its name, if other layers read it too


class Product(NamedTuple):
    """A multiplication, and the module whose matrix it takes."""

    module: str
    matrix: StoredTensor
    sizes: WeightProduct


class Operation(NamedTuple):
    output: Tensor | None  # None if it writes to a cache
    sources: tuple[Tensor, ...]
    device: Where | None = None  # None leaves it to the scheduler
    in_place: bool = False  # the output may take the place of a source (`ggml_op_can_inplace`)
    pool: Size = NOTHING
    product: Product | None = None


class Fusion(NamedTuple):
    """Operations that CUDA may run as one kernel. It then keeps some tensors until the last (`add_alloc_dep`)."""

    first: int
    last: int
    kept: tuple[Tensor, ...]


class EarlyRead(NamedTuple):
    """Mamba 2 and LFM2 read their convolution's history before the end of the layer before them has been added."""

    after: str  # the last point of that layer, for `Recorder.reached`
    size: Size


class Recorder:
    def __init__(
        self,
        modules: Mapping[str, Module],
        ubatch: Ubatch,
        place: Place,
        active_experts: int,
        fp32_products: Sequence[str],
    ) -> None:
        self.modules, self.ubatch, self.place, self.active_experts = modules, ubatch, place, active_experts
        self.operations: list[Operation] = []
        self.fusions: list[Fusion] = []
        self.fp32_products = fp32_products
        self.held: list[Tensor] = []  # outputs that nothing reads, and that are therefore never freed
        self.early_read: EarlyRead | None = None
        self.history: Tensor | None = None  # if the layer before has read it for this one
        self.next_history: Tensor | None = None
        self.modules_read: set[str] = set()
        self._moved = dict(place.moved)
        self._inputs: dict[str, Tensor] = {}

    def values(self, per_token: int) -> Size:
        """Of an FP32 tensor."""
        return Size(4 * self.ubatch.tokens * per_token)

    def width(self, tensor: Tensor) -> int:
        return tensor.size.fixed // (4 * self.ubatch.tokens)

    def home_of(self, module: str, part: str = "weight") -> Where:
        return self._moved.get(module if module == part else f"{module}.{part}", self.place.layer)

    def weight(self, module: str, part: str = "weight") -> Tensor:
        tensor = Tensor(Size(padded_bytes(self.modules[module].parts[part])), self.home_of(module, part))
        tensor.is_weight = True
        self.modules_read.add(module)
        return tensor

    def shared(self, name: str, size: Size, home: Where = Where.RAM) -> Tensor:
        """A tensor that many layers read. The graph's inputs, such as the masks, are made in system RAM."""
        if name not in self._inputs:
            self._inputs[name] = Tensor(size, home)
            self._inputs[name].shared_as = name
        return self._inputs[name]

    def share(self, tensor: Tensor, name: str) -> None:
        """Keeps a tensor for the later layers, which get it from `shared`."""
        tensor.shared_as, self._inputs[name] = name, tensor

    def view(self, tensor: Tensor, width: int | None = None) -> Tensor:
        """A reshaped or narrowed tensor. It takes no memory, but nothing can be done in its place."""
        return Tensor(tensor.size if width is None else self.values(width), base=tensor.base)

    def new(self, size: Size, *sources: Tensor, pool: Size = NOTHING, device: Where | None = None) -> Tensor:
        output = Tensor(size)
        self.operations.append(Operation(output, sources, device or self._by_weights(sources), pool=pool))
        return output

    def elementwise(self, first: Tensor, *others: Tensor, device: Where | None = None) -> Tensor:
        output, sources = Tensor(first.size), (first, *others)
        self.operations.append(Operation(output, sources, device or self._by_weights(sources), in_place=True))
        return output

    def write_to_cache(self, *sources: Tensor) -> None:
        self.operations.append(Operation(None, sources, self.place.layer))

    def with_part(self, tensor: Tensor, module: str, part: str = "weight") -> Tensor:
        """Adds a bias or multiplies by a scale, if the file has it."""
        if module in self.modules and part in self.modules[module].parts:
            return self.elementwise(tensor, self.weight(module, part))
        return tensor

    def norm(self, tensor: Tensor, module: str) -> Tensor:
        if module not in self.modules:
            return tensor
        normed = self.elementwise(tensor, device=self.place.layer if self.place.pins_norms else None)
        return self.with_part(self.with_part(normed, module), module, "bias")

    def matmul(self, module: str, tensor: Tensor, *, rows: int | None = None) -> Tensor:
        """With a matrix for each head, the output holds those of all heads."""
        rows = rows or self.ubatch.tokens
        dtype, shape, _ = self.modules[module].parts["weight"]
        inputs, outputs = shape[-1], self.modules[module].outputs or 1
        heads = shape[0] if len(shape) == 3 else 1
        product = WeightProduct(dtype, inputs, outputs // heads, rows, heads, in_fp32=module in self.fp32_products)
        output = self._multiply(module, product, Size(4 * rows * outputs), tensor)
        return self.with_part(self.with_part(output, module, "scale"), module, "bias")

    def expert_matmul(self, module: str, tensor: Tensor, chosen: Tensor) -> Tensor:
        parts, active = self.modules[module].parts, self.active_experts
        dtype, shape, _ = parts["weight"]
        in_fp32 = module in self.fp32_products
        product = WeightProduct(dtype, shape[-1], shape[-2], self.ubatch.tokens, 1, active, in_fp32)
        output = self._multiply(module, product, self.values(active * shape[-2]), tensor, chosen)
        return self.elementwise(output, self.weight(module, "bias"), chosen) if "bias" in parts else output

    def fuse_since(self, first: int, *kept: Tensor, through_next: bool = False) -> None:
        """With no tensors named, it keeps all that the operations read and write."""
        if not self.ubatch.is_optimized:
            return
        if not kept:
            operations = self.operations[first:]
            kept = tuple(each for op in operations for each in (op.output, *op.sources) if each is not None)
        self.fusions.append(Fusion(first, len(self.operations) - (0 if through_next else 1), kept))

    def reached(self, point: str) -> None:
        """Marks a place at which llama.cpp adds all that it has built so far to the graph."""
        if self.early_read and point == self.early_read.after:
            order = self.shared("order of the states", Size(4 * self.ubatch.sequences))
            self.next_history = self.new(self.early_read.size, order, device=self.place.next_layer)

    def _multiply(self, module: str, sizes: WeightProduct, size: Size, *inputs: Tensor) -> Tensor:
        output, sources = Tensor(size), (self.weight(module), *inputs)
        pool = Size(product_bytes(sizes, self.ubatch.capability))
        product = Product(module, self.modules[module].parts["weight"], sizes)
        self.operations.append(Operation(output, sources, self._by_weights(sources), pool=pool, product=product))
        return output

    def _by_weights(self, sources: Sequence[Tensor]) -> Where | None:
        """`ggml_backend_sched_backend_id_from_cur`: an operation goes where its weights are."""
        for source in sources:
            if source.is_weight:
                return self.place.offloads_to if source.home is Where.RAM else source.home
        return None
