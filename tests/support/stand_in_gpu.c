// A GPU for machines that have none. It has memory of its own, of a fixed size, and computes with
// llama.cpp's CPU backend. stand_in_gpu.py builds it and plugs it in.

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

// As on CUDA, weights in RAM are copied to the device for a batch of this many rows.
#define OFFLOAD_ROWS 32

static size_t capacity;
static bool integrated;
static atomic_size_t products;
static atomic_size_t used;
static struct ggml_backend_device device;
static struct ggml_backend_buffer_type memory;
static struct ggml_backend_reg registry;
static void (*free_host_buffer)(ggml_backend_buffer_t);

void stand_in_resize(size_t bytes, bool shares_ram) {
    capacity = bytes;
    integrated = shares_ram;
}

// The matrix products that it has computed.
size_t stand_in_products(void) { return products; }

static const char *memory_name(ggml_backend_buffer_type_t self) { return "StandIn"; }

static size_t alignment(ggml_backend_buffer_type_t self) { return 64; }

static void free_buffer(ggml_backend_buffer_t buffer) {
    used -= buffer->size;
    free_host_buffer(buffer);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t self, size_t size) {
    if (used + size > capacity)
        return NULL;
    ggml_backend_buffer_type_t host = ggml_backend_cpu_buffer_type();
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(host, size);
    if (!buffer)
        return NULL;
    used += size;
    free_host_buffer = buffer->iface.free_buffer;
    buffer->iface.free_buffer = free_buffer;
    buffer->buft = self;
    return buffer;
}

static const char *backend_name(ggml_backend_t self) { return "StandIn"; }

static void free_backend(ggml_backend_t self) {
    ggml_backend_free(self->context);
    free(self);
}

static enum ggml_status compute(ggml_backend_t self, struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const enum ggml_op op = ggml_graph_node(graph, i)->op;
        products += op == GGML_OP_MUL_MAT || op == GGML_OP_MUL_MAT_ID;
    }
    return ggml_backend_graph_compute(self->context, graph);
}

static ggml_backend_t open_backend(ggml_backend_dev_t self, const char *parameters) {
    static ggml_guid guid = "llamaloom's test";
    ggml_backend_t backend = malloc(sizeof *backend), cpu = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    *backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = backend_name, .free = free_backend, .graph_compute = compute},
        .device = self,
        .context = cpu,
    };
    return backend;
}

static const char *device_name(ggml_backend_dev_t self) { return "StandIn"; }

static void free_and_total(ggml_backend_dev_t self, size_t *spare, size_t *total) {
    *spare = capacity > used ? capacity - used : 0;
    *total = capacity;
}

static enum ggml_backend_dev_type kind(ggml_backend_dev_t self) {
    return integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *found) {
    found->name = found->description = device_name(self);
    found->type = kind(self);
    found->caps.mmap_support = !integrated;
    free_and_total(self, &found->memory_free, &found->memory_total);
}

static ggml_backend_buffer_type_t device_memory(ggml_backend_dev_t self) { return &memory; }

// Weights in RAM go here, and so are not repacked, which would keep them from being offloaded.
static ggml_backend_buffer_type_t host_memory(ggml_backend_dev_t self) {
    return ggml_backend_cpu_buffer_type();
}

static bool supports_op(ggml_backend_dev_t self, const struct ggml_tensor *op) {
    return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), op);
}

static bool supports_memory(ggml_backend_dev_t self, ggml_backend_buffer_type_t other) {
    return other == &memory;
}

static bool offloads(ggml_backend_dev_t self, const struct ggml_tensor *op) {
    if (op->op == GGML_OP_GET_ROWS)
        return false;
    if (op->op == GGML_OP_MUL_MAT_ID)
        return op->ne[2] >= OFFLOAD_ROWS;
    return (op->op == GGML_OP_MUL_MAT ? op->ne[1] : ggml_nrows(op)) >= OFFLOAD_ROWS;
}

static const char *registry_name(ggml_backend_reg_t self) { return "StandIn"; }

static size_t device_count(ggml_backend_reg_t self) { return 1; }

static ggml_backend_dev_t device_at(ggml_backend_reg_t self, size_t index) { return &device; }

static void set_threads(ggml_backend_t self, int threads) {
    ggml_backend_cpu_set_n_threads(self->context, threads);
}

// llama.cpp gives each backend that has this function the threads of the context.
static void *function_named(ggml_backend_reg_t self, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") ? NULL : set_threads;
}

void stand_in_unplug(void) { ggml_backend_unload(&registry); }

void stand_in_plug(void) {
    stand_in_resize((size_t)8 << 30, false);
    memory.iface = (struct ggml_backend_buffer_type_i){
        .get_name = memory_name,
        .alloc_buffer = allocate,
        .get_alignment = alignment,
    };
    memory.device = &device;
    device.iface = (struct ggml_backend_device_i){
        .get_name = device_name,
        .get_description = device_name,
        .get_memory = free_and_total,
        .get_type = kind,
        .get_props = properties,
        .init_backend = open_backend,
        .get_buffer_type = device_memory,
        .get_host_buffer_type = host_memory,
        .supports_op = supports_op,
        .supports_buft = supports_memory,
        .offload_op = offloads,
    };
    device.reg = &registry;
    registry.api_version = GGML_BACKEND_API_VERSION;
    registry.iface = (struct ggml_backend_reg_i){
        .get_name = registry_name,
        .get_device_count = device_count,
        .get_device = device_at,
        .get_proc_address = function_named,
    };
    ggml_backend_register(&registry);
}

__attribute__((constructor)) static void plug_if_asked(void) {
    if (getenv("LOOM_STAND_IN_GPU"))
        stand_in_plug();
}
