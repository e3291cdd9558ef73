"""What a context will be made with and what it will take, known before the weights are loaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from llamaloom.engine.profile import CPU, GPU, Profile
from llamaloom.engine.speculation.draft_head import BACKLOG, KEPT
from llamaloom.host.reservations import available_ram
from llamaloom.kernels.choice import installed
from llamaloom.models.draft_heads import ASSISTANT, EAGLE, UNSHARED, state_width, tapped_layers
from llamaloom.models.fitting import fit_gpu_layers
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import OWN_CACHES, ROLLS_BACK, memory_kind, read_layers, setting
from llamaloom.models.memory import MemoryEstimate, dominant_type, estimate
from llamaloom.native.context import MAX_SLOTS, ContextParams
from llamaloom.native.devices import shares_ram
from llamaloom.runtime.config import ContextConfig, LoadConfig

# The shares of free RAM and VRAM that "auto" may plan on.
HEADROOM, GPU_HEADROOM = 0.85, 0.9
# The fewest rows of logits in a batch.
_LEAST_OUTPUTS = 64
_HEAD_BATCH = 64
_FLOAT = 4
# Layers go to a GPU only as far as they leave room for a context of this size.
USEFUL_CONTEXT = 4096
# The longest draft that a recurrent state takes back by itself, and the share of the memory left
# by a context that its snapshots may take.
_MOST_ROLLBACK = 3
_ROLLBACK_SHARE = 0.25
# Its graph aborts on a batch of several sequences.
_LONE_SEQUENCES = ("plamo2",)


@dataclass(frozen=True)
class Placement:
    """The last `gpu_layers` are on the GPU, but for the experts of the first `cpu_experts`.

    While it `uses_gpu`, even for no layer, llama.cpp lends it the rest for each large batch.
    """

    gguf: GGUFInfo
    gpu_layers: int = 0
    cpu_experts: int = 0
    uses_gpu: bool = True
    # The header of the file that holds its draft head, which may be `gguf` itself.
    head: GGUFInfo | None = None
    # The VRAM that its contexts leave free for a projector.
    projector_vram: int = 0

    @property
    def profile(self) -> Profile:
        """The defaults that suit it."""
        return GPU if self.gpu_layers else CPU

    @property
    def lends(self) -> bool:
        """Whether the GPU computes large batches for layers that lie in RAM."""
        return self.uses_gpu and self.gpu_layers <= setting(self.gguf, "block_count")

    def maps(self, config: LoadConfig) -> bool:
        """Whether the weights in RAM stay pages of their file, which the system may drop."""
        return config.mmap and not config.mlock and not (self.uses_gpu and shares_ram())

    def params(self, config: ContextConfig) -> ContextParams:
        """All but the pool's size. What `config` leaves open gets the profile's least value."""
        gguf, profile = self.gguf, self.profile
        sequences = config.sequences or profile.sequences[-1]
        own_caches = gguf.architecture in OWN_CACHES
        # On other memory, every slot has a fixed cost.
        cheap = memory_kind(gguf) == "attention" and not own_caches
        spare = max(16, sequences) if cheap else max(2, sequences // 4)
        slots = min(MAX_SLOTS, sequences + spare if config.caches_prefixes else sequences)
        key_type, value_type = (
            dominant_type(gguf) if kind == "dominant" else kind
            for kind in (config.key_type, config.value_type)
        )
        # Any work on the CPU is done before a batch's launch returns.
        on_gpu = self.gpu_layers > setting(gguf, "block_count") and not self.cpu_experts
        layers = read_layers(gguf)
        # Quantized keys are rotated in two float copies of a layer's whole cache.
        keys = 0 if key_type in ("f32", "f16") else max((one.keys for one in layers), default=0)
        widest = max([setting(gguf, "embedding_length"), *(one.hidden for one in layers)])
        return ContextParams(
            pool_size=0,
            cells=0,
            slots=slots,
            batch_size=config.batch_size or profile.batch_sizes[-1],
            outputs=max(slots, _LEAST_OUTPUTS, sequences * profile.outputs_per_sequence),
            flash_attention=config.flash_attention,
            key_type=key_type,
            value_type=value_type,
            full_window=config.full_window,
            track_performance=config.track_performance,
            lends=self.lends,
            shift_bytes=2 * _FLOAT * keys,
            lora_bytes=2 * _FLOAT * widest,
            overlaps=on_gpu,
            shortlists=on_gpu,
            lone_sequences=gguf.architecture in _LONE_SEQUENCES,
            own_caches=own_caches,
        )

    def rollback(
        self, config: ContextConfig, params: ContextParams, cells: int, *, ram: int, vram: int
    ) -> int:
        """The most snapshots of a recurrent state that fit beside `cells`, if drafts are likely."""
        drafts = config.speculate or (config.speculate is None and (config.draft or self.head))
        if not drafts or self.gguf.architecture not in ROLLS_BACK:
            return 0
        plain = self.need(replace(params, rollback=0), cells)
        ram_left, vram_left = max(0, ram - plain.context_ram), max(0, vram - plain.context_vram)
        # llama.cpp aborts unless a batch is longer than the tokens that it keeps together.
        for count in range(min(_MOST_ROLLBACK, params.batch_size - 2, cells - 2), 0, -1):
            need = self.need(replace(params, rollback=count), cells)
            if (
                need.context_ram - plain.context_ram <= ram_left * _ROLLBACK_SHARE
                and need.context_vram - plain.context_vram <= vram_left * _ROLLBACK_SHARE
            ):
                return count
        return 0

    def need(self, params: ContextParams, cells: int) -> MemoryEstimate:
        """The memory of the weights, and of a context with a pool of `cells`."""
        need = self._estimate(params, cells)
        return need + self.head_need(params, cells) if self.head else need

    def head_params(self, params: ContextParams) -> ContextParams:
        """What the draft head's context is made with, beside one that has `params`."""
        assert self.head
        kind = self.head.architecture
        # One more slot keeps what it has read of a finished request for the next.
        slots = params.slots if kind == ASSISTANT else min(params.slots + 1, MAX_SLOTS)
        rows = max(slots, _HEAD_BATCH)
        return ContextParams(
            pool_size=max(params.pool_size, rows),
            cells=min(params.cells, self.profile.first_cells),
            slots=slots,
            batch_size=rows,
            outputs=rows if kind == EAGLE else slots,
            flash_attention=params.flash_attention,
            key_type=params.key_type,
            value_type=params.value_type,
            full_window=params.full_window,
            vulkan=params.vulkan,
            own_caches=kind in UNSHARED,
        )

    def head_need(self, params: ContextParams, cells: int) -> MemoryEstimate:
        """What the draft head adds: its file if it has one, its context, and hidden states."""
        assert self.head
        head, on_gpu = self.head, bool(self.gpu_layers)
        alone = Placement(head, -1 if on_gpu else 0, uses_gpu=False)
        need = alone._estimate(self.head_params(params), cells, head=True)
        waiting = 0 if head.architecture == ASSISTANT else (params.slots + KEPT) * BACKLOG
        width = state_width(self.gguf) * len(tapped_layers(head, self.gguf))
        states = (2 * params.batch_size + min(cells, waiting)) * width * _FLOAT
        size = 0 if head is self.gguf else head.size
        return need + MemoryEstimate(0 if on_gpu else size, size if on_gpu else 0, states, 0)

    def _estimate(self, params: ContextParams, cells: int, head: bool = False) -> MemoryEstimate:
        return estimate(
            self.gguf,
            gpu_layers=self.gpu_layers,
            pool_size=cells,
            sequences=params.slots,
            batch_size=params.batch_size,
            outputs=params.outputs,
            key_type=params.key_type,
            value_type=params.value_type,
            flash_attention=params.flash_attention,
            full_window=params.full_window,
            rollback=params.rollback,
            cpu_experts=self.cpu_experts,
            packed=bool(installed().kernels),
            lends=self.uses_gpu,
            head=head,
        )


def place(
    gguf: GGUFInfo, config: LoadConfig, vram: int, head: GGUFInfo | None = None, projector: int = 0
) -> Placement:
    """Where the weights go, on GPUs with `vram` bytes free. A projector would take `projector`.

    Layers make way only for a projector that the user named, since another may never be used.
    """
    context, budget = config.context, int(vram * GPU_HEADROOM)
    too_large = gguf.size > vram and shares_ram() and gguf.size > available_ram()
    if config.gpu_layers is None and too_large:
        # Only the CPU can compute on weights that are mapped, and so need not fit.
        return Placement(gguf, uses_gpu=False, head=head)
    params = Placement(gguf, setting(gguf, "block_count") + 1).params(context)
    cells = context.pool_size or max(USEFUL_CONTEXT, (context.context_size or (0,))[0])

    def need(layers: int, experts: int) -> MemoryEstimate:
        return Placement(gguf, layers, experts, head=head).need(params, cells)

    layers, experts = _spread(gguf, config, need, budget - projector * bool(context.projector))
    if not layers or need(layers, experts).vram + projector > budget:
        (layers, experts), projector = _spread(gguf, config, need, budget), 0
    if layers:
        return Placement(gguf, layers, experts, head=head, projector_vram=projector)
    # A GPU that holds no layer and has no room for a batch either is left alone.
    return Placement(gguf, uses_gpu=need(0, 0).vram <= budget, head=head)


def _spread(
    gguf: GGUFInfo, config: LoadConfig, need: Callable[[int, int], MemoryEstimate], budget: int
) -> tuple[int, int]:
    """The layers on the GPU, and those whose experts stay in RAM.

    A step reads few of a layer's experts, so they leave the GPU before whole layers do.
    """
    blocks = setting(gguf, "block_count")
    every, experts = blocks + 1, blocks if config.cpu_experts else 0
    if (asked := config.gpu_layers) is not None:
        return every if asked < 0 else min(asked, every), experts
    if need(every, blocks).model_vram < need(every, 0).model_vram:
        fitting = (count for count in range(experts, blocks) if need(every, count).vram <= budget)
        experts = next(fitting, blocks)
    return fit_gpu_layers(gguf, lambda layers: need(layers, experts), vram=budget), experts
