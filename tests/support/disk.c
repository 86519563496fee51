/* Preloaded, this makes the disk under any folder named "run" fail, for as long as a file exists.
 *
 * While there is a file "full", writes there are refused. While there is "stalled", they wait.
 * "read-only" refuses new folders too.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is(const char *state) { return access(state, F_OK) == 0; }

static int is_in_the_run(int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/run/");
}

ssize_t write(int descriptor, const void *data, size_t size) {
    static int is_torn;
    if (is_in_the_run(descriptor)) {
        while (is("stalled")) usleep(10000);
        if (is("full") && is_torn++) return errno = ENOSPC, -1;
        if (is("full")) size = (size + 1) / 2; /* As a real disk fills: within a block. */
    }
    return syscall(SYS_write, descriptor, data, size);
}

int mkdir(const char *path, mode_t mode) {
    if (strstr(path, "run") && is("read-only")) return errno = EROFS, -1;
    return syscall(SYS_mkdirat, AT_FDCWD, path, mode);
}
