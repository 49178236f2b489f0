// A stand-in for CUDA's driver: two GPUs' virtual memory API, on host memory, held to the rules that cuda.h states.
//
// An allocation is a file in the folder $GPU_FOLDER, locked by the descriptor that made it. Handles, mappings and
// exports all hold copies of that descriptor, so the lock lasts exactly as long as a real allocation would, in whichever
// processes. The locked files are thus the memory in use. A memfd could not be counted from outside like that.
//
// A call that breaks a rule fails, and adds the rule to the file `violations`. The switches are variables too.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GPUS 2
#define GRANULARITY ((size_t)2 << 20)
#define MAX_RECORDS 4096
#define AS_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define REQUIRE(condition, rule) \
    if (!(condition)) return violation(__func__, rule)

enum kind { CLOSED, HANDLE, RESERVATION, MAPPING };

// Records are never reused, so a stale handle cannot pass for a new one. A handle is its record's index plus one.
static struct record {
    enum kind kind;
    CUdeviceptr address;
    size_t size;
    int descriptor;
    int gpu;
    int can_export;
} records[MAX_RECORDS];
static int record_count;

static int is_on(const char *name) { return getenv(name) != NULL; }

static char *in_folder(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("GPU_FOLDER"), name);
    return path;
}

static CUresult violation(const char *function, const char *rule) {
    FILE *file = fopen(in_folder("violations"), "a");
    fprintf(file, "%s: %s\n", function, rule);
    fclose(file);
    return CUDA_ERROR_INVALID_VALUE;
}

static int add(struct record record) {
    if (record_count == MAX_RECORDS) abort();
    records[record_count] = record;
    return ++record_count;
}

static struct record *open_handle(CUmemGenericAllocationHandle handle) {
    int is_known = handle >= 1 && handle <= (unsigned)record_count;
    return is_known && records[handle - 1].kind == HANDLE ? &records[handle - 1] : NULL;
}

static struct record *overlapping(enum kind kind, CUdeviceptr address, size_t size) {
    for (struct record *each = records; each < records + record_count; each++)
        if (each->kind == kind && each->address < address + size && address < each->address + each->size) return each;
    return NULL;
}

static struct record *exactly(enum kind kind, CUdeviceptr address, size_t size) {
    struct record *found = overlapping(kind, address, size);
    return found && found->address == address && found->size == size ? found : NULL;
}

static int is_gpu(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < GPUS;
}

static void *without_access(void *address, size_t size, int flags) {
    return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

// Returns how many handles, reservations and mappings this process has not given back.
int open_records(void) {
    int count = 0;
    for (int index = 0; index < record_count; index++) count += records[index].kind != CLOSED;
    return count;
}

// Returns the size of all allocations that any process, or any message in a socket, still holds.
static size_t used_bytes(void) {
    glob_t found = {0};
    size_t used = 0;
    glob(in_folder("gpu?-*"), 0, NULL, &found);
    for (size_t index = 0; index < found.gl_pathc; index++) {
        int probe = open(found.gl_pathv[index], O_RDONLY);
        if (flock(probe, LOCK_SH | LOCK_NB)) used += lseek(probe, 0, SEEK_END);
        close(probe);
    }
    globfree(&found);
    return used;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
    REQUIRE(gpu >= 0 && gpu < GPUS, "no such device");
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *value = !is_on("GPU_NO_VMM");
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *value = !is_on("GPU_NO_DESCRIPTORS");
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        *value = CU_COMPUTEMODE_DEFAULT;
        if (is_on("GPU_EXCLUSIVE") && atoi(getenv("GPU_EXCLUSIVE")) == gpu) *value = CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
        return CUDA_SUCCESS;
    default:
        return violation(__func__, "the stand-in lacks this attribute");
    }
}

CUresult cuMemGetAllocationGranularity(
    size_t *granularity, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags option) {
    if (is_on("GPU_NO_VMM")) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(is_gpu(properties->location), "no such device");
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties, unsigned long long flags) {
    if (is_on("GPU_NO_VMM")) return CUDA_ERROR_NOT_SUPPORTED;
    REQUIRE(!flags, "flags must be 0");
    REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "the type must be pinned");
    REQUIRE(is_gpu(properties->location), "no such device");
    REQUIRE(size && size % GRANULARITY == 0, "not a multiple of the granularity");
    int can_export = properties->requestedHandleTypes & AS_DESCRIPTOR;
    if (can_export && is_on("GPU_NO_DESCRIPTORS")) return CUDA_ERROR_NOT_SUPPORTED;
    size_t used = used_bytes();
    if (is_on("GPU_BYTES") && used + size > strtoull(getenv("GPU_BYTES"), NULL, 10)) return CUDA_ERROR_OUT_OF_MEMORY;

    FILE *history = fopen(in_folder("used-at-each-create"), "a");
    fprintf(history, "%zu\n", used);
    fclose(history);
    int gpu = properties->location.id;
    int descriptor = mkstemp(in_folder(gpu ? "gpu1-XXXXXX" : "gpu0-XXXXXX"));
    if (descriptor < 0 || ftruncate(descriptor, size) || flock(descriptor, LOCK_EX)) abort();
    *handle = add((struct record){HANDLE, 0, size, descriptor, gpu, can_export});
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    struct record *allocation = open_handle(handle);
    REQUIRE(allocation, "the handle is not open");
    close(allocation->descriptor);
    allocation->kind = CLOSED;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(
    void *shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    struct record *allocation = open_handle(handle);
    REQUIRE(!flags, "flags must be 0");
    REQUIRE(allocation, "the handle is not open");
    REQUIRE(type == AS_DESCRIPTOR && allocation->can_export, "this handle type was not requested");
    if (is_on("GPU_EXPORT_FAILS")) return CUDA_ERROR_NOT_PERMITTED;
    *(int *)shareable = dup(allocation->descriptor);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(
    CUmemGenericAllocationHandle *handle, void *shareable, CUmemAllocationHandleType type) {
    REQUIRE(type == AS_DESCRIPTOR, "this handle type was not requested");
    char link[64];
    char path[PATH_MAX] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%ld", (long)shareable);  // the number itself, not a pointer to it
    const char *prefix = in_folder("gpu");
    REQUIRE(readlink(link, path, sizeof path - 1) > 0 && strstr(path, prefix) == path, "not an exported descriptor");
    if (is_on("GPU_IMPORT_FAILS")) return CUDA_ERROR_NOT_SUPPORTED;

    int descriptor = dup((long)shareable);
    size_t size = lseek(descriptor, 0, SEEK_END);
    if (is_on("GPU_FORGETS") && (ftruncate(descriptor, 0) || ftruncate(descriptor, size))) abort();
    *handle = add((struct record){HANDLE, 0, size, descriptor, path[strlen(prefix)] - '0', 0});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
    size_t page = getpagesize();
    REQUIRE(!flags, "flags must be 0");
    REQUIRE(size && size % page == 0 && hint % page == 0, "not a multiple of the host's page");
    REQUIRE(!(alignment & (alignment - 1)), "the alignment is no power of two");
    // The default alignment is not documented. So a range gets what was asked for, and never more by luck.
    if (alignment < page) alignment = page;
    CUdeviceptr start = (CUdeviceptr)without_access(NULL, size + 3 * alignment, 0);
    *address = start + -start % (2 * alignment) + alignment;
    add((struct record){RESERVATION, *address, size});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    struct record *reservation = exactly(RESERVATION, address, size);
    REQUIRE(reservation, "not a whole reservation");
    REQUIRE(!overlapping(MAPPING, address, size), "the range is mapped");
    reservation->kind = CLOSED;  // its addresses stay out of use, so a stale pointer faults
    return CUDA_SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    struct record *allocation = open_handle(handle);
    struct record *around = overlapping(RESERVATION, address, size);
    REQUIRE(!flags, "flags must be 0");
    REQUIRE(!offset, "the offset must be 0");
    REQUIRE(allocation, "the handle is not open");
    REQUIRE(size && size % GRANULARITY == 0 && address % GRANULARITY == 0, "not a multiple of the granularity");
    REQUIRE(size <= allocation->size, "larger than the allocation");
    REQUIRE(around && around->address <= address && address + size <= around->address + around->size, "not reserved");
    REQUIRE(!overlapping(MAPPING, address, size), "the range is mapped");
    if (mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->descriptor, 0) == MAP_FAILED) abort();
    add((struct record){MAPPING, address, size, dup(allocation->descriptor), allocation->gpu});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    struct record *mapping = exactly(MAPPING, address, size);
    REQUIRE(mapping, "not a whole mapping");
    without_access((void *)address, size, MAP_FIXED);
    close(mapping->descriptor);
    mapping->kind = CLOSED;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    struct record *mapping = exactly(MAPPING, address, size);
    REQUIRE(mapping, "not a whole mapping");
    REQUIRE(count == 1 && is_gpu(access->location), "no such device");
    REQUIRE(access->location.id == mapping->gpu, "these GPUs are not peers");
    int protection = PROT_NONE;
    if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ) protection = PROT_READ;
    if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) protection = PROT_READ | PROT_WRITE;
    if (protection == PROT_READ && is_on("GPU_NO_READ_ONLY")) return CUDA_ERROR_NOT_SUPPORTED;
    if (mprotect((void *)address, size, protection)) abort();
    return CUDA_SUCCESS;
}

// The bindings find every function through this one.
CUresult cuGetProcAddress_v2(
    const char *name, void **function, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return CUDA_SUCCESS;
}
