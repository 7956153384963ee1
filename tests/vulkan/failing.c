// A Vulkan loader that passes every call to the one in REAL_LOADER, until one kind of call starts to fail.
// LOSE_AFTER counts the submissions before the device is lost, and REFUSE_AFTER the allocations before memory runs out.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

typedef void* Lookup(void* owner, const char* name);

static Lookup* device_lookup;
static int (*real_submit)(void*, unsigned, const void*, void*);
static int (*real_allocate)(void*, const void*, const void*, void*);

static int is_spent(const char* variable, atomic_int* calls) {
    const char* limit = getenv(variable);
    return limit && atomic_fetch_add(calls, 1) >= atoi(limit);
}

static int submit(void* queue, unsigned count, const void* submissions, void* fence) {
    static atomic_int calls;
    return is_spent("LOSE_AFTER", &calls) ? DEVICE_LOST : real_submit(queue, count, submissions, fence);
}

static int allocate(void* device, const void* request, const void* allocator, void* memory) {
    static atomic_int calls;
    return is_spent("REFUSE_AFTER", &calls) ? OUT_OF_DEVICE_MEMORY : real_allocate(device, request, allocator, memory);
}

static void* look_up_in_device(void* device, const char* name) {
    void* function = device_lookup(device, name);
    if (!strcmp(name, "vkQueueSubmit")) return real_submit = function, submit;
    if (!strcmp(name, "vkAllocateMemory")) return real_allocate = function, allocate;
    return function;
}

void* vkGetInstanceProcAddr(void* instance, const char* name) {
    Lookup* lookup = dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
    void* function = lookup(instance, name);
    if (function && !strcmp(name, "vkGetDeviceProcAddr")) return device_lookup = function, look_up_in_device;
    return function;
}
