/* With LD_PRELOAD, makes this machine look like one that the tests cannot have.
 *
 * Hardware cycles always become page faults, so that the kernel's own logic of rates runs.
 *
 *   FAKE_ROOT       a folder whose files are opened in place of those of the same path
 *   FAKE_NO_CYCLES  there are no hardware counters at all
 *   FAKE_MAX_RATE   kernel.perf_event_max_sample_rate
 *   FAKE_LITTLE     CPU 1 counts cycles only if asked by this type of PMU
 *   FAKE_CROWDED    cycles have a counter for half of the time
 *   FAKE_DROPS      each sampling counter says that it has lost this many samples
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* The words that the reader gets from a counter. */
enum { COUNT, TIME_ENABLED, TIME_RUNNING, ID, LOST };
/* By descriptor. */
static struct { char is_cycles, takes_samples; } counters[4096];

static long number(const char *name)
{
    return getenv(name) ? atol(getenv(name)) : 0;
}

static const char *redirect(const char *path, char *other)
{
    if (!getenv("FAKE_ROOT") || path[0] != '/' || !path[1])
        return path;
    snprintf(other, PATH_MAX, "%s%s", getenv("FAKE_ROOT"), path);
    return access(other, F_OK) == 0 ? other : path;
}

int open64(const char *path, int flags, ...)
{
    char other[PATH_MAX];
    va_list list;
    va_start(list, flags);
    int mode = va_arg(list, int);
    va_end(list);
    return REAL(open64)(redirect(path, other), flags, mode);
}

DIR *opendir(const char *path)
{
    char other[PATH_MAX];
    return REAL(opendir)(strncmp(path, "/sys/", 5) == 0 ? redirect(path, other) : path);
}

static long open_counter(const struct perf_event_attr *asked, long pid, int cpu, long group, long flags)
{
    _Alignas(8) char copy[512];
    struct perf_event_attr *attr = memcpy(copy, asked, asked->size);
    int is_cycles = attr->type == PERF_TYPE_HARDWARE && (uint32_t)attr->config == PERF_COUNT_HW_CPU_CYCLES;
    long pmu = attr->config >> 32;
    if (number("FAKE_MAX_RATE") && attr->freq && (long)attr->sample_freq > number("FAKE_MAX_RATE"))
        return errno = EINVAL, -1;
    if (is_cycles && (number("FAKE_NO_CYCLES") || (cpu == 1 && pmu != number("FAKE_LITTLE"))))
        return errno = ENOENT, -1;
    if (is_cycles) {
        attr->type = PERF_TYPE_SOFTWARE;
        attr->config = PERF_COUNT_SW_PAGE_FAULTS;
    }
    long fd = REAL(syscall)(SYS_perf_event_open, attr, pid, cpu, group, flags);
    if (fd >= 0 && fd < 4096) {
        counters[fd].is_cycles = is_cycles;
        counters[fd].takes_samples = attr->sample_period != 0;
    }
    return fd;
}

long syscall(long call, ...)
{
    long a[6];
    va_list list;
    va_start(list, call);
    for (int i = 0; i < 6; i++)
        a[i] = va_arg(list, long);
    va_end(list);
    if (call == SYS_perf_event_open)
        return open_counter((void *)a[0], a[1], a[2], a[3], a[4]);
    return REAL(syscall)(call, a[0], a[1], a[2], a[3], a[4], a[5]);
}

ssize_t read(int fd, void *buffer, size_t size)
{
    ssize_t filled = REAL(syscall)(SYS_read, fd, buffer, size);
    uint64_t *words = buffer;
    if (fd < 0 || fd >= 4096 || filled != 8 * (LOST + 1))
        return filled;
    if (counters[fd].is_cycles && number("FAKE_CROWDED"))
        words[TIME_RUNNING] /= 2;
    if (counters[fd].takes_samples)
        words[LOST] += number("FAKE_DROPS");
    return filled;
}

int close(int fd)
{
    if (fd >= 0 && fd < 4096)
        memset(&counters[fd], 0, sizeof counters[fd]);
    return REAL(syscall)(SYS_close, fd);
}
