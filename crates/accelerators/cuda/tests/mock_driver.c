// Stands in for NVIDIA's driver: two H100s whose memory is the host's, and whose kernels do nothing.
//
// With it burn's CUDA backend starts, tunes and compiles through a real NVRTC, on a machine with no GPU. If
// MOCK_DRIVER_LOG names a file, it gets a line for each module that is loaded and for each copy from a GPU.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION 13090
#endif
#ifndef GPUS
#define GPUS 2
#endif
#ifndef INIT
#define INIT 0
#endif

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

static void note(const char *event, const char *detail, size_t length) {
  const char *path = getenv("MOCK_DRIVER_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) {
    fprintf(log, "%s %.*s\n", event, (int)length, detail);
    fclose(log);
  }
}

static void note_number(const char *event, size_t number) {
  char count[32];
  note(event, count, snprintf(count, sizeof count, "%zu", number));
}

// Functions that only succeed, and those that also hand out a handle through their first argument.
#define SUCCEEDS(name) int name() { return SUCCESS; }
#define CREATES(name) int name(void **handle) { *handle = malloc(1); return SUCCESS; }

SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeIm2colWide)
SUCCEEDS(cuTensorMapEncodeTiled)
CREATES(cuEventCreate)
CREATES(cuStreamCreate)
CREATES(cuStreamCreateWithPriority)

// NVRTC would go on to call the real driver's private functions.
int cuInit() {
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  return strstr(caller.dli_fname, "libnvrtc") ? NOT_SUPPORTED : INIT;
}

// cubecl doubles a measurement's work until it takes 20 ms.
enum { MILLISECONDS = 21 };
int cuEventSynchronize() { usleep(MILLISECONDS * 1000); return SUCCESS; }

int cuDriverGetVersion(int *version) { *version = VERSION; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = GPUS; return SUCCESS; }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuDeviceGetName(char *name, int length) { snprintf(name, length, "Mock H100"); return SUCCESS; }
int cuDeviceGetLuid() { return NOT_SUPPORTED; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = 8ul << 30; return SUCCESS; }
int cuLaunchKernel(void *function, int x, int y, int z, int width, int height, int depth, int shared, void *stream) {
  note_number("launch-on", (size_t)stream);
  return SUCCESS;
}
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return SUCCESS; }
int cuGetErrorName(int error, const char **name) { *name = "the mock's error"; return SUCCESS; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
int cuEventElapsedTime(float *milliseconds) { *milliseconds = MILLISECONDS; return SUCCESS; }
int cuEventElapsedTime_v2(float *milliseconds) { return cuEventElapsedTime(milliseconds); }

int cuDeviceGetPCIBusId(char *id, int length, int device) {
  snprintf(id, length, "0000:0%d:00.0", device + 1);
  return SUCCESS;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
  memset(uuid, 0, 16);
  uuid[0] = device + 1;
  return SUCCESS;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
#ifdef MIG
  device = 99;
#endif
  return cuDeviceGetUuid_v2(uuid, device);
}

int cuDeviceGetAttribute(int *value, int attribute) {
  static const int values[256] = {
      [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64,  // the units of a block
      [5] = 2147483647, [6] = 65535, [7] = 65535,    // the blocks of a grid
      [10] = 32, [16] = 132,                         // a warp, and the multiprocessors
      [75] = 9,                                      // the compute capability
      [97] = 232448,                                 // a block's shared memory
  };
  *value = values[attribute];
  return SUCCESS;
}

static _Thread_local void *current;
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)(intptr_t)(device + 1); return SUCCESS; }
int cuCtxSetCurrent(void *context) { current = context; return SUCCESS; }
int cuCtxGetCurrent(void **context) { *context = current; return SUCCESS; }

int cuModuleLoadData(void **module, const char *ptx) {
  const char *target = strstr(ptx, ".target "), *entry = strstr(ptx, ".entry ");
  if (target && entry) {
    char line[256];
    int length = snprintf(line, sizeof line, "%.*s %.*s", (int)strcspn(target + 8, ",\n"), target + 8,
                          (int)strcspn(entry + 7, "("), entry + 7);
    note("module", line, length);
  }
  *module = malloc(1);
  return SUCCESS;
}
CREATES(cuModuleGetFunction)

// Pages are touched only by copies, and are never given back.
int cuMemAlloc_v2(void **address, size_t bytes) {
  *address = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *address == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}
int cuMemAllocAsync(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemAllocHost_v2(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeAsync)
SUCCEEDS(cuMemFreeHost)

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return SUCCESS; }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes) { memmove(to, from, bytes); return SUCCESS; }

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes) {
  note_number("to-host", bytes);
  memcpy(to, from, bytes);
  return SUCCESS;
}

int cuMemcpyPeerAsync(void *to, void *to_context, const void *from, void *from_context, size_t bytes) {
  note_number("to-peer", bytes);
  memcpy(to, from, bytes);
  return to_context == from_context ? NOT_SUPPORTED : SUCCESS;
}

struct Side {
  size_t x, y;
  int memory;
  char *host, *device;
  void *array;
  size_t pitch;
};
struct Copy2D {
  struct Side from, to;
  size_t width, height;
};
enum { HOST = 1 };

static char *row(const struct Side *side, size_t index) {
  return (side->memory == HOST ? side->host : side->device) + (side->y + index) * side->pitch + side->x;
}

int cuMemcpy2DAsync_v2(const struct Copy2D *copy) {
  if (copy->to.memory == HOST) note_number("to-host", copy->width * copy->height);
  for (size_t index = 0; index < copy->height; index++) memcpy(row(&copy->to, index), row(&copy->from, index), copy->width);
  return SUCCESS;
}
