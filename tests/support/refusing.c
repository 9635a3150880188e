/* Preloaded, it fails mmap and flock for the files below REFUSE_FOLDER, with the errnos in REFUSE_MMAP and
   REFUSE_FLOCK. The variables are read at each call, so a process may change them. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refuses(const char *variable, int descriptor) {
    const char *folder = getenv("REFUSE_FOLDER"), *code = getenv(variable);
    char link[64], path[PATH_MAX] = {0};
    if (descriptor < 0 || !folder || !code || !atoi(code)) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, folder, strlen(folder))) return 0;
    errno = atoi(code);
    return 1;
}

void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    if (refuses("REFUSE_MMAP", descriptor)) return (void *)-1;
    return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
}

void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

int flock(int descriptor, int operation) {
    return refuses("REFUSE_FLOCK", descriptor) ? -1 : syscall(SYS_flock, descriptor, operation);
}
