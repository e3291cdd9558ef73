// The buffer type that packs weights as they are loaded.
//
// llama.cpp puts an adapter's tensors beside the weights that they adapt, so packing is decided
// tensor by tensor. Whatever we cannot compute on a packed tensor is given an unpacked copy.
#include "plug.h"

enum { BYTES_PER_PACKER = 1 << 18, PIECE_BYTES = 16 << 20 };

#define TYPE_OF(format) TYPE_##format,

enum format format_of(const struct tensor *t) {
    static const int types[FORMATS] = {EACH_QUANTIZED(TYPE_OF) EACH_FLOAT(TYPE_OF)};
    enum format format = 0;
    while (format < FORMATS && types[format] != t->type)
        format++;
    return format;
}

// A matrix may end in a partial panel, but the experts in a stack must each begin with a new one.
static bool is_packable(const struct tensor *t) {
    // llama.cpp has a transform for these that is faster than any product.
    static const char hadamard[] = "prism.hadamard.";
    if (!strncmp(t->name, hadamard, sizeof hadamard - 1))
        return false;
    return format_of(t) < FORMATS && t->ne[0] % 32 == 0 && t->ne[1] >= LEAST_ROWS &&
           (t->ne[1] % PANEL == 0 || row_count(t) == t->ne[1]);
}

bool is_left(const struct loom *loom, const struct tensor *t) {
    return loom->settings.left_types >> t->type & 1;
}

bool is_packed(const struct tensor *t) {
    const struct buffer *buffer = t ? root_of(t)->buffer : NULL;
    return buffer && buffer->buft->iface.get_name == WEIGHT_METHODS.get_name &&
           is_packable(root_of(t)) && !is_left(buffer->buft->context, root_of(t));
}

bool is_in_ram(const struct tensor *t) {
    struct buffer_type *type = root_of(t)->buffer ? root_of(t)->buffer->buft : NULL;
    return type && type->iface.is_host && type->iface.is_host(type);
}

bool is_plain_matrix(const struct tensor *t) {
    return is_in_ram(t) && root_of(t)->buffer->usage == BACKEND_BUFFER_USAGE_WEIGHTS &&
           is_packable(root_of(t));
}

bool lies_on_panels(const struct tensor *w) {
    const size_t row_bytes = root_of(w)->nb[1], panel = PANEL * row_bytes;
    return !w->view_src || (w->ne[0] == w->view_src->ne[0] && w->nb[0] == w->view_src->nb[0] &&
                            w->nb[1] == row_bytes && w->view_offs % panel == 0 &&
                            (w->ne[2] == 1 || w->nb[2] % panel == 0));
}

void read_packed_row(const struct tensor *t, int64_t row, uint8_t *out) {
    const uint8_t *panel = (uint8_t *)t->data + row / PANEL * PANEL * t->nb[1];
    unpack_row(format_of(t), out, panel, t->nb[1], row % PANEL);
}

struct packing {
    const struct tensor *tensor;
    const uint8_t *plain;
    int64_t begin, end;
    bool mapped;
};

// The packed copy replaces the file's pages, which would otherwise count against the process too.
static void pack_rows(void *argument) {
    const struct packing *p = argument;
    const struct loom *loom = p->tensor->buffer->buft->context;
    const size_t row_bytes = p->tensor->nb[1];
    const uint8_t *kept = p->plain + p->begin * row_bytes;
    for (int64_t row = p->begin; row < p->end; row += PANEL) {
        const int rows = MIN(PANEL, p->end - row);
        const uint8_t *plain = p->plain + row * row_bytes, *end = plain + rows * row_bytes;
        loom->kernels->pack[format_of(p->tensor)]((uint8_t *)p->tensor->data + row * row_bytes,
                                                  plain, row_bytes, rows);
        if (p->mapped && (end - kept >= PIECE_BYTES || row + rows == p->end)) {
            drop_pages(kept, end);
            kept = end;
        }
    }
}

static void pack_tensor(const struct tensor *t, const uint8_t *plain, int threads, bool mapped) {
    const int64_t rows = row_count(t), panels = divide_up(rows, PANEL);
    const int wanted = MIN(divide_up(ggml.nbytes(t), BYTES_PER_PACKER), panels);
    const int count = MIN(MIN(threads, MOST_WORKERS), wanted);
    struct packing parts[MOST_WORKERS];
    for (int i = 0; i < count; i++)
        parts[i] = (struct packing){t, plain, panels * i / count * PANEL,
                                    MIN(panels * (i + 1) / count * PANEL, rows), mapped};
    run_parts(pack_rows, parts, sizeof *parts, count);
}

// Copies bytes as the file had them, counted from the start of the root tensor.
static void read_plain(const struct tensor *root, uint8_t *out, size_t offset, size_t size) {
    const size_t row_bytes = root->nb[1], bytes = block_bytes(format_of(root));
    uint8_t block[MOST_BLOCK_BYTES];
    for (size_t at = offset, taken; at < offset + size; at += taken, out += taken) {
        const size_t row = at / row_bytes, within = at % row_bytes % bytes;
        const size_t start = row / PANEL * PANEL * row_bytes + (at % row_bytes - within) * PANEL;
        unpack_row(format_of(root), block, (uint8_t *)root->data + start, bytes, row % PANEL);
        taken = MIN(bytes - within, offset + size - at);
        memcpy(out, block + within, taken);
    }
}

static void get_tensor(struct buffer *buffer, const struct tensor *t, void *out, size_t offset,
                       size_t size) {
    struct loom *loom = buffer->buft->context;
    if (!is_packed(t)) {
        memcpy(out, (char *)t->data + offset, size);
        return;
    }
    read_plain(root_of(t), out, t->view_offs + offset, size);
    loom->counts[UNPACKED_BYTES] += size;
}

// The loaders of models and adapters set each tensor whole, and nothing writes to weights later.
static void set_tensor(struct buffer *buffer, struct tensor *t, const void *plain, size_t offset,
                       size_t size) {
    struct loom *loom = buffer->buft->context;
    if (!is_packed(t)) {
        memcpy((char *)t->data + offset, plain, size);
        return;
    }
    if (t->view_src || size != ggml.nbytes(t))
        abort();
    pack_tensor(t, plain, loom->settings.threads, loom->settings.mapped);
    loom->counts[PACKED_BYTES] += size;
}

static void free_buffer(struct buffer *buffer) { free_pages(buffer->context, buffer->size); }
static void *get_base(struct buffer *buffer) { return buffer->context; }
static void clear(struct buffer *buffer, uint8_t x) { memset(buffer->context, x, buffer->size); }

static struct buffer *alloc_buffer(struct buffer_type *type, size_t size) {
    const struct loom *loom = type->context;
    void *memory = allocate_pages(size, loom->settings.lock);
    if (!memory)
        return NULL;
    const struct buffer_methods methods = {.free_buffer = free_buffer,
                                           .get_base = get_base,
                                           .set_tensor = set_tensor,
                                           .get_tensor = get_tensor,
                                           .clear = clear};
    return ggml.backend_buffer_init(type, methods, memory, size);
}

static const char *get_name(struct buffer_type *type) { return "LOOM_PACKED"; }
static size_t get_alignment(struct buffer_type *type) { return 64; }

static size_t get_alloc_size(struct buffer_type *type, const struct tensor *t) {
    return is_packable(t) ? round_up(row_count(t), PANEL) * t->nb[1] : ggml.nbytes(t);
}

const struct buffer_type_methods WEIGHT_METHODS = {.get_name = get_name,
                                                   .alloc_buffer = alloc_buffer,
                                                   .get_alignment = get_alignment,
                                                   .get_alloc_size = get_alloc_size};
