// A libcuda.so.1 with one device, whose memory is the heap and whose kernels are the CUDA source
// compiled into this library. The real cuda-bindings call it, so they pack the arguments as they
// would for a GPU. The signatures and status codes are cuda.h's own.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "instructions.cuh"

struct CUctx_st {};
struct CUmod_st {
    std::string ptx;
};
struct CUfunc_st {
    void (*entry)(void*, void*, void*, void*, int, int, void*);
    unsigned max_threads;
};

namespace {

bool initialised;
CUctx_st primary;
thread_local int contexts_pushed;

template <typename Action>
CUresult in_context(Action action) {
    if (!contexts_pushed) return CUDA_ERROR_INVALID_CONTEXT;
    action();
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** address, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
    *address = dlsym(RTLD_DEFAULT, (std::string(name) + "_v2").c_str());
    if (!*address) *address = dlsym(RTLD_DEFAULT, name);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    initialised = flags == 0;
    return initialised ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    if (!initialised) return CUDA_ERROR_NOT_INITIALIZED;
    *device = ordinal;
    return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != &primary) return CUDA_ERROR_INVALID_CONTEXT;
    ++contexts_pushed;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    return in_context([&] { *context = &primary, --contexts_pushed; });
}

// Exactly the bytes asked for, so that AddressSanitizer sees the first access past them.
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    return in_context([&] { *address = CUdeviceptr(std::malloc(bytes)); });
}

CUresult cuMemFree(CUdeviceptr address) {
    return in_context([&] { std::free((void*)address); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
    return in_context([&] { std::memcpy((void*)to, from, bytes); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
    return in_context([&] { std::memcpy(to, (void*)from, bytes); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    return in_context([&] { *module = new CUmod_st{static_cast<const char*>(image)}; });
}

// The name and the launch bound come from the PTX that ships.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const size_t at = module->ptx.find(".visible .entry " + std::string(name) + "(");
    void* entry = dlsym(RTLD_DEFAULT, name);
    if (at == std::string::npos || !entry) return CUDA_ERROR_NOT_FOUND;
    const std::string directive = ".maxntid ";
    const unsigned bound = std::stoul(module->ptx.substr(module->ptx.find(directive, at) + directive.size()));
    *function = new CUfunc_st{reinterpret_cast<decltype(CUfunc_st::entry)>(entry), bound};
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream, void** arguments, void** extra) {
    const bool flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
    if (!flat || !grid_x || !block_x || block_x > function->max_threads || shared_bytes || extra)
        return CUDA_ERROR_INVALID_VALUE;
    auto pointer = [&](int i) { return *static_cast<void**>(arguments[i]); };
    auto integer = [&](int i) { return *static_cast<int*>(arguments[i]); };
    return in_context([&] {
        run_grid(grid_x, block_x, [&] {
            function->entry(pointer(0), pointer(1), pointer(2), pointer(3), integer(4), integer(5), pointer(6));
        });
    });
}
