// NVIDIA's driver for an RTX 30 card that refuses all memory, or with -DNVRTC an NVRTC. MAJOR is the version of CUDA.
#include <string.h>

#ifdef NVRTC
int nvrtcVersion(int* major, int* minor) { return *major = MAJOR, *minor = 9, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* archs) { return *archs = 86, 0; }
#else
int cuDriverGetVersion(int* version) { return *version = 1000 * MAJOR + 40, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "a stub"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes) { return *bytes = 1ul << 33, 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = 1ul << 32, 0; }
// Attributes 75 and 76 are the compute capability.
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? 8 : which == 76 ? 6 : 46, 0; }
int cuMemHostAlloc(void) { return 2; }
#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetUuid_v2)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
#endif
