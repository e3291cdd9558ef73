// What we use of llama.cpp's tensor library, ggml, at the pinned version.
//
// Most of these structs are private to it. The comment above each gives its name there, and its
// fields keep theirs, so that a test can hold every offset and constant against the pinned source.
// A `void *` among functions is one that we leave empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Each has the value of the same name after GGML_.
enum {
    BACKEND_API_VERSION = 3,
    BACKEND_BUFFER_USAGE_WEIGHTS = 1,
    BACKEND_DEVICE_TYPE_CPU = 0,
    BACKEND_DEVICE_TYPE_ACCEL = 3,
    GLU_OP_GEGLU = 1,
    GLU_OP_SWIGLU = 2,
    GLU_OP_SWIGLU_OAI = 3,
    MAX_SRC = 10,
    N_TASKS_MAX = -1,
    OP_NONE = 0,
    OP_ADD = 2,
    OP_ADD_ID = 3,
    OP_MUL = 6,
    OP_DIV = 7,
    OP_SUM_ROWS = 14,
    OP_CONCAT = 21,
    OP_NORM = 23,
    OP_RMS_NORM = 24,
    OP_MUL_MAT = 28,
    OP_MUL_MAT_ID = 29,
    OP_SCALE = 31,
    OP_CPY = 33,
    OP_CONT = 34,
    OP_RESHAPE = 35,
    OP_VIEW = 36,
    OP_PERMUTE = 37,
    OP_TRANSPOSE = 38,
    OP_GET_ROWS = 39,
    OP_SET_ROWS = 41,
    OP_SOFT_MAX = 43,
    OP_ROPE = 45,
    OP_CLAMP = 47,
    OP_ARANGE = 64,
    OP_ARGSORT = 66,
    OP_FLASH_ATTN_EXT = 71,
    OP_SSM_CONV = 73,
    OP_GATED_DELTA_NET = 83,
    OP_UNARY = 89,
    OP_CUSTOM = 93,
    OP_GLU = 98,
    ROPE_TYPE_NORMAL = 0,
    ROPE_TYPE_VISION = 24,
    SORT_ORDER_DESC = 1,
    STATUS_ALLOC_FAILED = -2,
    TENSOR_FLAG_INPUT = 1,
    TENSOR_FLAG_OUTPUT = 2,
    TENSOR_FLAG_COMPUTE = 16,
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ4_XS = 23,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
    TYPE_BF16 = 30,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    UNARY_OP_SIGMOID = 7,
    UNARY_OP_GELU = 8,
    UNARY_OP_SILU = 10,
    UNARY_OP_SOFTPLUS = 15,
};

struct backend;
struct buffer;
struct buffer_type;
struct device;
struct registry;

// ggml_tensor
struct tensor {
    int type;
    struct buffer *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct tensor *src[MAX_SRC];
    struct tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra;
    char padding[8];
};

// ggml_hash_set
struct tensor_set {
    size_t size;
    uint32_t *used;
    struct tensor **keys;
};

// ggml_cgraph
struct graph {
    int size, n_nodes, n_leafs;
    struct tensor **nodes;
    void *grads, *grad_accs, *leafs;
    int32_t *use_counts;
    struct tensor_set visited_hash_set;
    int order;
    uint64_t uid;
};

// ggml_custom_op_params
struct custom_op {
    void (*fun)(struct tensor *, int thread, int threads, void *);
    int n_tasks;
    void *userdata;
};

// ggml_type_traits
struct type_traits {
    const char *type_name;
    int64_t blck_size, blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void *, float *, int64_t);
    void *from_float_ref;
};

// ggml_backend_buffer_type_i
struct buffer_type_methods {
    const char *(*get_name)(struct buffer_type *);
    struct buffer *(*alloc_buffer)(struct buffer_type *, size_t);
    void *alloc_buffer_n;
    size_t (*get_alignment)(struct buffer_type *);
    void *get_max_size;
    size_t (*get_alloc_size)(struct buffer_type *, const struct tensor *);
    void *get_alloc_size_n;
    bool (*is_host)(struct buffer_type *);
};

// ggml_backend_buffer_type
struct buffer_type {
    struct buffer_type_methods iface;
    struct device *device;
    void *context;
};

// ggml_backend_buffer_i
struct buffer_methods {
    void (*free_buffer)(struct buffer *);
    void *(*get_base)(struct buffer *);
    void *init_tensor, *memset_tensor;
    void (*set_tensor)(struct buffer *, struct tensor *, const void *, size_t, size_t);
    void (*get_tensor)(struct buffer *, const struct tensor *, void *, size_t, size_t);
    void *set_tensor_2d, *get_tensor_2d, *cpy_tensor;
    void (*clear)(struct buffer *, uint8_t);
    void *reset, *set_tensor_n, *get_tensor_n, *cpy_tensor_n;
};

// ggml_backend_buffer
struct buffer {
    struct buffer_methods iface;
    struct buffer_type *buft;
    void *context;
    size_t size;
    int usage;
};

// ggml_backend_i
struct backend_methods {
    const char *(*get_name)(struct backend *);
    void (*free)(struct backend *);
    void *set_tensor_async, *get_tensor_async, *set_tensor_2d_async, *get_tensor_2d_async;
    void *cpy_tensor_async, *synchronize;
    void *graph_plan_create, *graph_plan_free, *graph_plan_update, *graph_plan_compute;
    int (*graph_compute)(struct backend *, struct graph *);
    void *event_record, *event_wait, *graph_optimize;
};

// ggml_backend
struct backend {
    const uint8_t *guid;
    struct backend_methods iface;
    struct device *device;
    void *context;
};

// ggml_backend_dev_caps
struct capabilities {
    bool async, host_buffer, buffer_from_host_ptr, events, mmap_support;
};

// ggml_backend_dev_props
struct properties {
    const char *name, *description;
    size_t memory_free, memory_total;
    int type;
    const char *device_id;
    struct capabilities caps;
};

// ggml_backend_device_i
struct device_methods {
    const char *(*get_name)(struct device *);
    const char *(*get_description)(struct device *);
    void (*get_memory)(struct device *, size_t *, size_t *);
    int (*get_type)(struct device *);
    void (*get_props)(struct device *, struct properties *);
    struct backend *(*init_backend)(struct device *, const char *);
    struct buffer_type *(*get_buffer_type)(struct device *);
    void *get_host_buffer_type, *buffer_from_host_ptr;
    bool (*supports_op)(struct device *, const struct tensor *);
    bool (*supports_buft)(struct device *, struct buffer_type *);
    void *offload_op, *event_new, *event_free, *event_synchronize;
};

// ggml_backend_device
struct device {
    struct device_methods iface;
    struct registry *reg;
    void *context;
};

// ggml_backend_reg_i
struct registry_methods {
    const char *(*get_name)(struct registry *);
    size_t (*get_device_count)(struct registry *);
    void *get_device;
    void *(*get_proc_address)(struct registry *, const char *);
};

// ggml_backend_reg
struct registry {
    int api_version;
    struct registry_methods iface;
    void *context;
};

// Its public functions, each less the prefix ggml_. They are handed in, so that we link to nothing.
struct functions {
    struct buffer *(*backend_buffer_init)(struct buffer_type *, struct buffer_methods, void *,
                                          size_t);
    struct buffer_type *(*backend_cpu_buffer_type)(void);
    struct device *(*backend_dev_by_type)(int);
    const struct type_traits *(*get_type_traits)(int);
    size_t (*nbytes)(const struct tensor *);
    const char *(*op_name)(int);
    size_t (*tensor_overhead)(void);
};

extern struct functions ggml;
