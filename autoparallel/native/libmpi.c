// Loads the MPI library that the host process has already loaded, or else the one that belongs to the launcher.
#define _GNU_SOURCE
#include "libmpi.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __APPLE__
#define MPICH "libmpi.12.dylib"
#define OPEN_MPI "libmpi.40.dylib"
#else
#define MPICH "libmpi.so.12"
#define OPEN_MPI "libmpi.so.40"
#endif
#define DEBIAN_MPICH "libmpich.so.12"
#define VARIABLE "AUTOPARALLEL_LIBMPI"

enum { MODE = RTLD_LAZY | RTLD_GLOBAL }; // Open MPI's plug-ins look for its symbols in the process

static void *find_loaded_library(void) {
    // Search the executable first: if it is linked with Open MPI, it holds the objects behind MPI's constants.
    void *program = dlopen(NULL, RTLD_LAZY);
    if (dlsym(program, "MPI_Init_thread"))
        return program;
    const char *names[] = {MPICH, OPEN_MPI, DEBIAN_MPICH};
    void *library = NULL;
    for (size_t i = 0; i < COUNT(names) && !library; i++)
        library = dlopen(names[i], RTLD_LAZY | RTLD_NOLOAD);
    return library;
}

static long get_parent_pid(long process) {
    char path[64];
    char line[256];
    (void)snprintf(path, sizeof path, "/proc/%ld/status", process);
    FILE *status = fopen(path, "r");
    if (!status)
        return 0;
    long parent = 0;
    while (!parent && fgets(line, sizeof line, status))
        if (strncmp(line, "PPid:", 5) == 0)
            parent = strtol(line + 5, NULL, 10);
    (void)fclose(status);
    return parent;
}

// The mpich wheel, like most installations, has PREFIX/bin/mpiexec and PREFIX/lib, which is not on the loader's path.
static void *open_launcher_library(const char *name) {
    void *library = NULL;
    for (long process = getppid(); process > 0 && !library; process = get_parent_pid(process)) {
        char path[PATH_MAX + 64];
        char program[PATH_MAX] = "";
        (void)snprintf(path, sizeof path, "/proc/%ld/exe", process);
        char *last_slash = readlink(path, program, sizeof program - 1) > 0 ? strrchr(program, '/') : NULL;
        if (last_slash) {
            *last_slash = '\0';
            (void)snprintf(path, sizeof path, "%s/../lib/%s", program, name);
            library = dlopen(path, MODE);
        }
    }
    return library;
}

static Error open_library(void **library) {
    *library = find_loaded_library();
    if (*library)
        return NULL;
    const char *override = getenv(VARIABLE);
    if (override && *override) {
        *library = dlopen(override, MODE);
        return *library ? NULL : format_error("cannot load the MPI that " VARIABLE " names: %s", dlerror());
    }
    bool is_under_open_mpi = getenv("OMPI_COMM_WORLD_SIZE") != NULL;
    const char *name = is_under_open_mpi ? OPEN_MPI : MPICH;
    *library = open_launcher_library(name);
    if (!*library)
        *library = dlopen(name, MODE);
    if (!*library && !is_under_open_mpi)
        *library = dlopen(DEBIAN_MPICH, MODE);
    if (!*library)
        return format_error("cannot find %s. Start one process for each rank with mpiexec, or set " VARIABLE
                            " to the path of your launcher's MPI library.",
                            name);
    return NULL;
}

static bool has_standard_abi(void *library) {
    int (*abi_version)(int *, int *) = dlsym(library, "MPI_Abi_get_version");
    int major = 0;
    int minor = 0;
    return abi_version && abi_version(&major, &minor) == 0 && major > 0;
}

static Error find_symbol(void *library, const char *name, void *slot) {
    void *symbol = dlsym(library, name);
    memcpy(slot, (const void *)&symbol, sizeof symbol);
    return symbol ? NULL : format_error("this MPI lacks %s: the op library needs MPI 3 or later", name);
}

Error load_libmpi(LibMpi *mpi) {
    void *library = NULL;
    TRY(open_library(&library));
    if (has_standard_abi(library))
        return format_error("this process has loaded libmpi_abi, and the op library needs " MPICH " or " OPEN_MPI);
    bool is_open_mpi = dlsym(library, "ompi_mpi_comm_world") != NULL;
#define FIND_FUNCTION(name, ...) TRY(find_symbol(library, "MPI_" #name, (void *)&mpi->name));
#define FIND_CONSTANT(name, mpich, open_mpi) mpi->name = is_open_mpi ? (Handle)dlsym(library, open_mpi) : (mpich);
    MPI_FUNCTIONS(FIND_FUNCTION)
    MPI_CONSTANTS(FIND_CONSTANT)
    return NULL;
}
