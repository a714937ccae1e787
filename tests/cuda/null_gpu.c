// A CUDA runtime whose kernels do nothing, so that torch's own build for CUDA runs without a GPU.
// It keeps the rules of capturing, and counts launches and bytes. Every other function of NVIDIA's
// libraries gives 0, which means success. Parameters that are not needed are left out at the end.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

long launches, graph_launches, live_graphs, waits, allocated, peak, capacity = 1L << 35;

// Errors

static __thread int last_error;
static int fail(int error) { return last_error = error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "not allowed in a capture";
}

const char *cudaGetErrorName(void) { return ""; }
const char *cudnnGetErrorString(void) { return ""; }

// The device, and what only has to give a plausible answer

#define GIVES(function, value) int function(int *result) { return *result = value, 0; }
GIVES(cudaGetDeviceCount, 1)
GIVES(cudaGetDevice, 0)
GIVES(cudaDriverGetVersion, 13000)
GIVES(cudaRuntimeGetVersion, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

static long handles;
static int make(long *handle) { return *handle = handles += 16, 0; }
#define MAKES(function) int function(long *handle) { return make(handle); }
MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreateWithFlags)
MAKES(cuCtxGetCurrent)
MAKES(cublasCreate_v2)
MAKES(cudnnCreate)
MAKES(cudnnCreateTensorDescriptor)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .major = 9, .multiProcessorCount = 132, .warpSize = 32, .totalGlobalMem = capacity,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .maxBlocksPerMultiProcessor = 32, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 166912, .l2CacheSize = 1 << 25,
    };
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = 9, 0;
    case cudaDevAttrComputeCapabilityMinor: return *value = 0, 0;
    case cudaDevAttrMultiProcessorCount: return *value = 132, 0;
    default: return *value = 166912, 0;  // Bytes of shared memory.
    }
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90,
    };
    return 0;
}

int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -5, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) { return *is_active = 1, 0; }
void *__cudaRegisterFatBinary(void *binary) { return binary; }
static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

// Captures and launches

static __thread void *captured_stream, *launch_stream;
static __thread int is_spoilt, mode;
static long captures;

static int outside_a_capture(void) {
    if (!captured_stream || mode == cudaStreamCaptureModeRelaxed) return 0;
    is_spoilt = 1;
    return fail(cudaErrorStreamCaptureUnsupported);
}

static int launch(void *stream) {
    if (captured_stream && stream == captured_stream)
        return is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : 0;
    launches++;
    return outside_a_capture();
}

int cudaStreamBeginCapture(void *stream) {
    if (!stream || captured_stream) return fail(cudaErrorStreamCaptureUnsupported);
    captured_stream = stream, is_spoilt = 0, captures++;
    return 0;
}

int cudaStreamEndCapture(void *stream, long *graph) {
    captured_stream = 0;
    return is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : make(graph);
}

int cudaStreamIsCapturing(void *stream, int *status) {
    return *status = stream && stream == captured_stream ? 1 + is_spoilt : 0, 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, long *id, long *graph) {
    if (id) *id = captures;
    if (graph) make(graph);
    return cudaStreamIsCapturing(stream, status);
}

int cudaThreadExchangeStreamCaptureMode(int *other) {
    int old = mode;
    return mode = *other, *other = old, 0;
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(long *handle) { return live_graphs++, make(handle); }
int cudaGraphExecDestroy(void) { return live_graphs--, outside_a_capture(); }
int cudaGraphLaunch(void) { return graph_launches++, outside_a_capture(); }
int cudaStreamSynchronize(void) { return waits++, outside_a_capture(); }
int cudaDeviceSynchronize(void) { return waits++, outside_a_capture(); }

typedef struct { unsigned x, y, z; } Grid;
int __cudaLaunchKernel(void *f, Grid a, Grid b, void *args, size_t room, void *stream) { return launch(stream); }
int cudaLaunchKernel(void *f, Grid a, Grid b, void *args, size_t room, void *stream) { return launch(stream); }
int __cudaPushCallConfiguration(Grid a, Grid b, size_t room, void *stream) { return launch_stream = stream, 0; }
int __cudaPopCallConfiguration(Grid *a, Grid *b, size_t *room, void **stream) { return *stream = launch_stream, 0; }

// Memory

int cudaMalloc(void **memory, size_t size) {
    if (allocated + size > capacity) return fail(cudaErrorMemoryAllocation);
    *memory = aligned_alloc(512, size);
    allocated += malloc_usable_size(*memory);
    peak = allocated > peak ? allocated : peak;
    return 0;
}

int cudaFree(void *memory) { return allocated -= malloc_usable_size(memory), free(memory), 0; }
int cudaHostAlloc(void **memory, size_t size) { return *memory = malloc(size), 0; }
int cudaMemGetInfo(size_t *left, size_t *all) { return *left = capacity - allocated, *all = capacity, 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *found) { return found->type = 0; }
int cudaMemsetAsync(void *to, int byte, size_t size, void *stream) { return launch(stream); }

int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    if (!captured_stream) memmove(to, from, size);
    return launch(stream);
}

// cuBLAS and cuDNN have one algorithm for everything, which needs no memory.

#define THREE void *, void *, void *
int cublasLtMatmulAlgoGetHeuristic(THREE, THREE, THREE, int *count) { return *count = 1, 0; }
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(THREE, THREE, void *, void *, size_t *size) { return *size = 0; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(THREE, void *, void *, size_t *size) { return *size = 0; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(THREE, THREE, THREE, void *, size_t *size) { return *size = 0; }
int cudnnBackendCreateDescriptor(int type, long *handle) { return make(handle); }
size_t cudnnGetVersion(void) { return 92000; }
size_t cudnnGetCudartVersion(void) { return 13000; }
int cudnnGetProperty(int part, int *value) { return *value = (int[]){9, 20, 0}[part], 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long room, long *count, void *items) {
    enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23, KNOB_CHOICES = 302, KNOB_INFO = 1302 };
    if (count) *count = type == INT64 || (type == DESCRIPTOR && name != KNOB_CHOICES && name != KNOB_INFO);
    if (room && items) memset(items, 0, type == INT64 ? 8 : type == INT32 ? 4 : 0);
    return 0;
}
