// Runs operations on one thread, with a mark before and after each for a trace to find.
//
// Each line of the input is one: "ours" or "stock", "product" or "attention", ggml's type, rows,
// width and depth. A product's width is its columns. Attention's is its cells, and its depth is the
// size of a head.
#include <dlfcn.h>
#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MARK() __asm__ volatile("hint #127" : : : "memory")

// The query heads that share attention's one KV head.
enum { HEADS = 4 };

// The device reads these as its `struct settings`: one thread, and weights of every type packed.
static const struct {
    int threads;
    bool pack, others[27];
} SETTINGS = {.threads = 1, .pack = true};

bool loom_bind(void *(*find)(const char *));
ggml_backend_dev_t loom_open(int set, const void *settings);
ggml_backend_buffer_type_t loom_weights(ggml_backend_dev_t);

static void *find(const char *name) { return dlsym(RTLD_DEFAULT, name); }

static struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
}

static void fill(struct ggml_tensor *tensor, int byte) {
    void *bytes = memset(malloc(ggml_nbytes(tensor)), byte, ggml_nbytes(tensor));
    ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
    free(bytes);
}

// False if the device does not take that node.
static bool compute(ggml_backend_dev_t device, struct ggml_context *context,
                    struct ggml_tensor *node) {
    if (!ggml_backend_dev_supports_op(device, node))
        return false;
    ggml_backend_alloc_ctx_tensors_from_buft(context, ggml_backend_cpu_buffer_type());
    // The fourth is attention's mask, which hides no cell.
    for (int i = 0; node->src[i]; i++)
        fill(node->src[i], i == 3 ? 0 : 0x3c);
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, node);
    ggml_backend_t backend = ggml_backend_dev_init(device, NULL);
    const ggml_backend_set_n_threads_t set_threads = ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(device), "ggml_backend_set_n_threads");
    set_threads(backend, 1);
    MARK();
    const enum ggml_status status = ggml_backend_graph_compute(backend, graph);
    MARK();
    return status == GGML_STATUS_SUCCESS;
}

// False if weights of that type do not belong in that kind of buffer.
static bool multiply(ggml_backend_dev_t device, ggml_backend_buffer_type_t kind, int type, int rows,
                     int columns, int depth) {
    struct ggml_context *weights = new_context(), *rest = new_context();
    struct ggml_tensor *w = ggml_new_tensor_2d(weights, type, depth, columns);
    struct ggml_tensor *x = ggml_new_tensor_2d(rest, GGML_TYPE_F32, depth, rows);
    ggml_backend_alloc_ctx_tensors_from_buft(weights, kind);
    return compute(device, rest, ggml_mul_mat(rest, w, x));
}

static bool attend(ggml_backend_dev_t device, int type, int rows, int cells, int size) {
    struct ggml_context *c = new_context();
    struct ggml_tensor *node = ggml_flash_attn_ext(
        c, ggml_new_tensor_3d(c, GGML_TYPE_F32, size, rows, HEADS),
        ggml_new_tensor_2d(c, type, size, cells), ggml_new_tensor_2d(c, type, size, cells),
        ggml_new_tensor_2d(c, GGML_TYPE_F16, cells, rows), 1, 0, 0);
    return compute(device, c, node);
}

int main(void) {
    const ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    const ggml_backend_dev_get_extra_bufts_t extra_buffers = ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts");
    const ggml_backend_dev_t ours = loom_bind(find) ? loom_open(0, &SETTINGS) : NULL;
    char who[8], operation[16];
    int type, rows, width, depth;
    while (ours &&
           scanf("%7s %15s %d %d %d %d", who, operation, &type, &rows, &width, &depth) == 6) {
        const bool is_ours = !strcmp(who, "ours");
        bool done;
        if (!strcmp(operation, "attention"))
            done = attend(is_ours ? ours : cpu, type, rows, width, depth);
        else if (is_ours)
            done = multiply(ours, loom_weights(ours), type, rows, width, depth);
        else
            // As for a model, llama.cpp repacks the weights if it can.
            done = multiply(cpu, extra_buffers(cpu)[0], type, rows, width, depth) ||
                   multiply(cpu, ggml_backend_cpu_buffer_type(), type, rows, width, depth);
        if (!done)
            return 1;
    }
    return !ours;
}
