#define _GNU_SOURCE
#include "libnccl.h"

#include <dlfcn.h>
#include <stdbool.h>

NcclLibrary nccl;

Error load_nccl(void) {
    static bool is_loaded;
    if (is_loaded)
        return NULL;
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library)
        return format_error("cannot load NCCL: %s. Install it, for example with `pip install nvidia-nccl-cu13`.",
                            dlerror());
#define FIND_FUNCTION(Result, name, ...)                                                                               \
    nccl.name = dlsym(library, #name);                                                                                 \
    if (!nccl.name)                                                                                                    \
        return format_error("cannot find " #name ": the op library needs NCCL 2.14 or later");
    NCCL_FUNCTIONS(FIND_FUNCTION)
    // The copies go through the CUDA runtime that the provider has loaded.
    library = dlopen("libcudart.so.13", RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        library = dlopen("libcudart.so.12", RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        return format_error("the backend nccl needs a provider that uses CUDA 12 or 13");
    CUDA_FUNCTIONS(FIND_FUNCTION)
    is_loaded = true;
    return NULL;
}
