/* LD_PRELOAD shim that simulates hardware and kernel behaviour that the test machine does not have. It always
 * replaces hardware cycles with page faults, so the kernel's frequency logic still runs.
 *
 *   FAKE_ROOT       directory whose files shadow those with the same absolute path
 *   FAKE_CLOCK      cpu-clock ticks once per this many page faults
 *   FAKE_NO_CYCLES  there are no hardware counters
 *   FAKE_PERIOD     in frequency mode, every page fault is a cycles sample with this period
 *   FAKE_MAX_RATE   kernel.perf_event_max_sample_rate
 *   FAKE_CPU1_PMU   CPU 1 counts cycles only with this PMU type
 *   FAKE_MULTIPLEX  cycles are multiplexed, running half of the time
 *   FAKE_DROPS      each sampling counter reports this many lost samples
 *   FAKE_VM         KVM has a mediated PMU; opening cycles without exclude_guest fails if this is
 *                   `running`, and aborts the process if it is `starting`
 *   FAKE_BUILD_IDS  MMAP2 records have PERF_RECORD_MISC_MMAP_BUILD_ID left set by another perf session
 *   FAKE_NO_KERNEL  the kernel may not be sampled, as for an ordinary user
 *   FAKE_NO_READS   process_vm_readv is denied
 *   FAKE_CPUSET     no thread can be pinned to a CPU
 *   FAKE_OLD_SCHED  as for an ordinary user before Linux 6.12, and a woken holder does not preempt
 *   FAKE_SLOW_PROC  opening /proc/ID/comm blocks until this Unix socket's listener, if any, hangs up
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* Layout of read() on a perf counter. */
enum { COUNT, TIME_ENABLED, TIME_RUNNING, ID, LOST };
/* Indexed by file descriptor. */
static struct { char is_cycles, takes_samples, is_edited; } counters[4096];
/* The kernel's ring is read-only, so sysprof-rs is given a copy when records have to be edited. */
static struct { struct perf_event_mmap_page *real, *copy; } rings[4096];
static int n_rings;
static pthread_mutex_t rings_lock = PTHREAD_MUTEX_INITIALIZER;

static long env_number(const char *name)
{
    return getenv(name) ? atol(getenv(name)) : 0;
}

static const char *redirect(const char *path, char *fake_path)
{
    if (!getenv("FAKE_ROOT") || path[0] != '/' || !path[1])
        return path;
    snprintf(fake_path, PATH_MAX, "%s%s", getenv("FAKE_ROOT"), path);
    return access(fake_path, F_OK) == 0 ? fake_path : path;
}

static void wait_for_listener(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char byte;
    if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0)
        while (recv(fd, &byte, 1, 0) < 0 && errno == EINTR)
            ;
    close(fd);
}

int open64(const char *path, int flags, ...)
{
    char fake_path[PATH_MAX];
    va_list list;
    va_start(list, flags);
    int mode = va_arg(list, int);
    va_end(list);
    if (getenv("FAKE_SLOW_PROC") && fnmatch("/proc/*/comm", path, FNM_PATHNAME) == 0)
        wait_for_listener(getenv("FAKE_SLOW_PROC"));
    return REAL(open64)(redirect(path, fake_path), flags, mode);
}

DIR *opendir(const char *path)
{
    char fake_path[PATH_MAX];
    return REAL(opendir)(strncmp(path, "/sys/", 5) == 0 ? redirect(path, fake_path) : path);
}

static long open_counter(const struct perf_event_attr *requested, long pid, int cpu, long group, long flags)
{
    _Alignas(8) char copy[512];
    struct perf_event_attr *attr = memcpy(copy, requested, requested->size);
    int is_cycles = attr->type == PERF_TYPE_HARDWARE && (uint32_t)attr->config == PERF_COUNT_HW_CPU_CYCLES;
    long pmu = attr->config >> 32;
    if (env_number("FAKE_MAX_RATE") && attr->freq && (long)attr->sample_freq > env_number("FAKE_MAX_RATE"))
        return errno = EINVAL, -1;
    if (is_cycles && (env_number("FAKE_NO_CYCLES") || (cpu == 1 && pmu != env_number("FAKE_CPU1_PMU"))))
        return errno = ENOENT, -1;
    if (is_cycles && getenv("FAKE_VM") && !attr->exclude_guest) {
        if (strcmp(getenv("FAKE_VM"), "starting") == 0)
            abort();
        return errno = EOPNOTSUPP, -1;
    }
    if (attr->type == PERF_TYPE_SOFTWARE && attr->config == PERF_COUNT_SW_CPU_CLOCK && env_number("FAKE_CLOCK")) {
        attr->config = PERF_COUNT_SW_PAGE_FAULTS;
        attr->sample_period = env_number("FAKE_CLOCK");
    }
    int fakes_period = is_cycles && (attr->sample_type & PERF_SAMPLE_PERIOD) && env_number("FAKE_PERIOD");
    if (fakes_period) {
        attr->freq = 0;
        attr->sample_period = 1;
    }
    if (is_cycles) {
        attr->type = PERF_TYPE_SOFTWARE;
        attr->config = PERF_COUNT_SW_PAGE_FAULTS;
    }
    long fd = REAL(syscall)(SYS_perf_event_open, attr, pid, cpu, group, flags);
    if (fd >= 0 && fd < 4096) {
        counters[fd].is_cycles = is_cycles;
        counters[fd].takes_samples = attr->sample_period != 0;
        counters[fd].is_edited = fakes_period || (attr->mmap2 && attr->comm && env_number("FAKE_BUILD_IDS"));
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
    if (call == SYS_perf_event_open && env_number("FAKE_NO_KERNEL") && !((struct perf_event_attr *)a[0])->exclude_kernel)
        return errno = EACCES, -1;
    if (call == SYS_perf_event_open)
        return open_counter((void *)a[0], a[1], a[2], a[3], a[4]);
    if (call == SYS_sched_setattr && env_number("FAKE_OLD_SCHED"))
        return sched_setscheduler(a[0], SCHED_IDLE, &(struct sched_param){0}), errno = EPERM, -1;
    return REAL(syscall)(call, a[0], a[1], a[2], a[3], a[4], a[5]);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *local, unsigned long n_local, const struct iovec *remote,
                         unsigned long n_remote, unsigned long flags)
{
    if (env_number("FAKE_NO_READS"))
        return errno = EPERM, -1;
    return REAL(syscall)(SYS_process_vm_readv, pid, local, n_local, remote, n_remote, flags);
}

int sched_setaffinity(pid_t tid, size_t size, const cpu_set_t *cpus)
{
    return env_number("FAKE_CPUSET") ? errno = EINVAL, -1 : REAL(sched_setaffinity)(tid, size, cpus);
}

ssize_t read(int fd, void *buffer, size_t size)
{
    ssize_t filled = REAL(syscall)(SYS_read, fd, buffer, size);
    uint64_t *words = buffer;
    if (fd < 0 || fd >= 4096 || filled != 8 * (LOST + 1))
        return filled;
    if (counters[fd].is_cycles && env_number("FAKE_MULTIPLEX"))
        words[TIME_RUNNING] /= 2;
    if (counters[fd].takes_samples)
        words[LOST] += env_number("FAKE_DROPS");
    return filled;
}

void *mmap64(void *address, size_t size, int protection, int flags, int fd, off64_t offset)
{
    struct perf_event_mmap_page *real = REAL(mmap64)(address, size, protection, flags, fd, offset);
    if (real == MAP_FAILED || fd < 0 || fd >= 4096 || !counters[fd].is_edited)
        return real;
    void *copy = REAL(mmap64)(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&rings_lock);
    rings[n_rings].real = real;
    rings[n_rings++].copy = copy;
    pthread_mutex_unlock(&rings_lock);
    return copy;
}

int munmap(void *address, size_t size)
{
    pthread_mutex_lock(&rings_lock);
    for (int i = 0; i < n_rings; i++)
        if (rings[i].copy == address)
            rings[i] = rings[--n_rings];
    pthread_mutex_unlock(&rings_lock);
    return REAL(munmap)(address, size);
}

static uint64_t *word_at(struct perf_event_mmap_page *ring, const struct perf_event_mmap_page *real, uint64_t at)
{
    return (uint64_t *)((char *)ring + real->data_offset + at % real->data_size);
}

static void copy_records(struct perf_event_mmap_page *real, struct perf_event_mmap_page *copy)
{
    uint64_t head = __atomic_load_n(&real->data_head, __ATOMIC_ACQUIRE);
    for (uint64_t at = copy->data_head; at < head; at += 8)
        *word_at(copy, real, at) = *word_at(real, real, at);
    for (uint64_t at = copy->data_head; at < head;) {
        struct perf_event_header header;
        memcpy(&header, word_at(copy, real, at), 8);
        if (header.type == PERF_RECORD_MMAP2)
            header.misc |= PERF_RECORD_MISC_MMAP_BUILD_ID;
        /* The period follows the header, identifier, IP, PID/TID and timestamp. */
        if (header.type == PERF_RECORD_SAMPLE)
            *word_at(copy, real, at + 5 * 8) = env_number("FAKE_PERIOD");
        memcpy(word_at(copy, real, at), &header, 8);
        at += header.size;
    }
    __atomic_store_n(&copy->data_head, head, __ATOMIC_RELEASE);
    __atomic_store_n(&real->data_tail, __atomic_load_n(&copy->data_tail, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
}

/* To drain a ring, sysprof-rs reads the clock and then consumes the older records, so refresh the copies here. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int status = REAL(clock_gettime)(clock, time);
    pthread_mutex_lock(&rings_lock);
    for (int i = 0; i < n_rings; i++)
        copy_records(rings[i].real, rings[i].copy);
    pthread_mutex_unlock(&rings_lock);
    return status;
}

int close(int fd)
{
    if (fd >= 0 && fd < 4096)
        memset(&counters[fd], 0, sizeof counters[fd]);
    return REAL(syscall)(SYS_close, fd);
}
