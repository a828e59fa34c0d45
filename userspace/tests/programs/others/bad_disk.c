/* LD_PRELOAD shim that simulates filesystem failures. Files under $FULL_DIR are limited to $FREE_BYTES bytes.
 * $NO_TMPFILE makes O_TMPFILE fail. $SIGNAL raises that signal during the first write to a file. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

int open64(const char *path, int flags, ...)
{
    __builtin_va_list rest;
    __builtin_va_start(rest, flags);
    int mode = __builtin_va_arg(rest, int);
    __builtin_va_end(rest);
    if ((flags & O_TMPFILE) == O_TMPFILE && getenv("NO_TMPFILE"))
        return errno = EOPNOTSUPP, -1;
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t write(int fd, const void *bytes, size_t size)
{
    struct stat file;
    if (fd > 2 && fstat(fd, &file) == 0 && S_ISREG(file.st_mode)) {
        if (getenv("SIGNAL"))
            for (kill(getpid(), atoi(getenv("SIGNAL")));;)
                pause();
        char link[32], path[4096] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
        if (getenv("FULL_DIR") && readlink(link, path, sizeof path - 1) > 0 && strstr(path, getenv("FULL_DIR"))) {
            long free_bytes = atol(getenv("FREE_BYTES")) - file.st_size;
            if (free_bytes <= 0)
                return errno = ENOSPC, -1;
            size = size < (size_t)free_bytes ? size : (size_t)free_bytes;
        }
    }
    return syscall(SYS_write, fd, bytes, size);
}
