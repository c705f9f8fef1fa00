/* A CUDA driver, runtime and NVML whose one GPU is host memory. Only the calls that we make.
 *
 * It knows its allocations, so a copy or a binding outside one fails as it would on a GPU.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, CAPABILITY_MAJOR = 75 };

static struct block { char *start; size_t size; struct block *next; } *blocks;
static int has_context;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

/* For the stand-in: the bytes from `address` to the end of its allocation, or -1 if it has none. */
long standin_room(const char *address) {
    for (struct block *b = blocks; b; b = b->next)
        if (b->start <= address && address <= b->start + b->size) return b->start + b->size - address;
    return -1;
}

int cudaMalloc(void **address, size_t size) {
    if (!size) return *address = NULL, OK;
    if (!(*address = malloc(size))) return OUT_OF_MEMORY;
    memset(*address, 0xff, size); /* NaN in every float type, for whoever reads it unwritten. */
    struct block *b = malloc(sizeof *b);
    *b = (struct block){*address, size, blocks};
    return blocks = b, OK;
}

int cudaFree(void *address) {
    for (struct block **link = &blocks, *b; (b = *link); link = &b->next)
        if (b->start == address) return *link = b->next, free(address), free(b), OK;
    return address ? INVALID_VALUE : OK;
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    if (!size) return OK;
    if (kind == HOST_TO_DEVICE && standin_room(to) < (long)size) return INVALID_VALUE;
    if (kind == DEVICE_TO_HOST && standin_room(from) < (long)size) return INVALID_VALUE;
    return memmove(to, from, size), OK;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    return cudaMemcpy(to, from, size, kind);
}
int cudaStreamCreate(void **stream) { return *stream = malloc(1), OK; }
int cudaStreamDestroy(void *stream) { return free(stream), OK; }
int cudaStreamSynchronize(void *stream) { return OK; }
int cudaRuntimeGetVersion(int *version) { return *version = setting("STANDIN_CUDA"), OK; }

int cuInit(unsigned flags) { return setting("STANDIN_GPUS") ? OK : NO_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = setting("STANDIN_DRIVER"), OK; }
int cuDeviceGetCount(int *count) { return *count = setting("STANDIN_GPUS"), OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return *value = attribute == CAPABILITY_MAJOR ? 8 : 6, OK;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &has_context, OK; }
int cuCtxCreate_v2(void **context, unsigned flags, int device) { return INVALID_VALUE; }
int cuCtxSetCurrent(void *context) { return has_context = context == &has_context, OK; }
int cuCtxSynchronize(void) { return has_context ? OK : INVALID_CONTEXT; }
int cuStreamCreate(void **stream, unsigned flags) {
    return has_context ? cudaStreamCreate(stream) : INVALID_CONTEXT;
}
int cuMemAlloc_v2(void **address, size_t size) {
    return !has_context ? INVALID_CONTEXT : size ? cudaMalloc(address, size) : INVALID_VALUE;
}
int cuMemFree_v2(void *address) { return cudaFree(address); }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size, HOST_TO_DEVICE); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size, DEVICE_TO_HOST); }

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "999.1"), OK; }
