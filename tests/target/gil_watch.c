/* Preloaded into Python. Reports each opening, reading or mapping of a weights file, and whether the GIL is held. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void report(const char *path) {
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    if (holds_gil && strstr(path, ".safetensors")) dprintf(2, "GIL %s %s\n", holds_gil() ? "held" : "free", path);
}

static void report_descriptor(int descriptor) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".safetensors")) report(path);
}

/* Every argument of these calls is passed in a register, so one signature serves them all. */
#define WATCH(name, action)                                                \
    long watched_##name(long, long, long, long, long, long) __asm__(#name); \
    long watched_##name(long a, long b, long c, long d, long e, long f) {  \
        static long (*real)(long, long, long, long, long, long);           \
        if (!real) real = dlsym(RTLD_NEXT, #name);                         \
        action;                                                            \
        return real(a, b, c, d, e, f);                                     \
    }

WATCH(open64, if (strstr((char *)a, ".safetensors")) report((char *)a))
WATCH(read, report_descriptor(a))
WATCH(pread64, report_descriptor(a))
WATCH(preadv64, report_descriptor(a))
WATCH(preadv64v2, report_descriptor(a))
WATCH(mmap64, if ((int)e >= 0) report_descriptor(e))
