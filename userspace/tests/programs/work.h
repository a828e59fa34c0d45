/* Shared helpers for the profiled test programs. argv[1] selects a mode. Each workload function takes exactly
 * $FAULTS page faults or, if that is unset, spins for $WORK seconds of CPU time. */
#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Prevents inlining and cloning. The alignment makes identical loops equally fast, even under emulation. */
#define NOINLINE __attribute__((noipa, aligned(256)))
/* Placed after a call, prevents tail-call optimisation. */
#define NO_TAIL_CALL() __asm__ volatile("")
#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))

/* These are macros so that their samples are attributed to the calling function. `REPEAT(n);` is a busy loop. */
#define REPEAT(n) for (volatile unsigned left = (n); left > 0; left--)
#define FAULT() (*(volatile char *)fresh_page() = 1)
#define FAULT_OR_SPIN(iterations) do { if (faults) FAULT(); else REPEAT(iterations); } while (0)
#define WHILE_WORKING for (double end = faults ? faults : seconds(CLOCK_THREAD_CPUTIME_ID) + work_seconds(); \
    faults ? end-- > 0 : __builtin_isinf(end) || seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
#define WORK() WHILE_WORKING FAULT_OR_SPIN(200000)
#define MODE(name) if (argc > 1 && strcmp(argv[1], name) == 0)

/* Machine code that sets up a frame pointer, then counts its argument down (LOOP) or stores through it (STORE). */
#ifdef __aarch64__
#define LOOP_CODE(name) unsigned name[] = {0xa9bf7bfd, 0x910003fd, 0x71000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0}
#define STORE_CODE(name) unsigned name[] = {0xa9bf7bfd, 0x910003fd, 0x3900001f, 0xa8c17bfd, 0xd65f03c0}
#else
#define LOOP_CODE(name) unsigned char name[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xcf, 0x75, 0xfc, 0x5d, 0xc3}
#define STORE_CODE(name) unsigned char name[] = {0x55, 0x48, 0x89, 0xe5, 0xc6, 0x07, 0x00, 0x5d, 0xc3}
#endif

static inline double work_seconds(void)
{
    return getenv("WORK") ? atof(getenv("WORK")) : 0.3;
}

static inline double seconds(clockid_t clock)
{
    struct timespec now;
    CHECK(clock_gettime(clock, &now) == 0);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Signals that the test may attach. The alarm kills the program if the test leaks it. */
static inline void print_ready(void)
{
    alarm(600);
    puts("ready");
    fflush(stdout);
}

static int faults; /* $FAULTS, or 0 if the workloads spin instead */
static char *scratch_page;

/* Blocks until the test has seen sysprof-rs idle; see support/sync.rs. Does nothing unless stdin is a socket. */
static NOINLINE __attribute__((unused)) void sync_with_test(size_t bytes) /* 1, or 0 for a dry run */
{
    char byte = 0;
    if (write(0, &byte, bytes) >= 0)
        CHECK(read(0, &byte, bytes) >= 0);
}

/* Returns a page whose next access faults, if $FAULTS is set. */
static NOINLINE __attribute__((unused)) char *fresh_page(void)
{
    if (!faults)
        return scratch_page;
    sync_with_test(1);
    CHECK(madvise(scratch_page, 1, MADV_DONTNEED) == 0);
    return scratch_page;
}

/* Takes incidental page faults early, so that the functions under test fault only in FAULT(). Touches this
 * ELF file's pages and 32 kB of stack, and resolves the PLT entries that fresh_page() uses. Call it again
 * after a fork or on a deep stack. */
static NOINLINE void prefault(void)
{
    extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden")));
    const char *base = (const char *)&__ehdr_start;
    const ElfW(Phdr) *segment = (const ElfW(Phdr) *)(base + __ehdr_start.e_phoff);
    size_t bias = __ehdr_start.e_type == ET_DYN ? (size_t)base : 0;
    for (int left = __ehdr_start.e_phnum; left > 0; left--, segment++) {
        size_t start = bias + segment->p_vaddr;
        for (size_t at = start & -4096; segment->p_type == PT_LOAD && at < start + segment->p_memsz; at += 4096)
            (void)*(volatile const char *)at;
    }
    volatile char stack[32768];
    for (unsigned at = 0; at < sizeof stack; at += 2048)
        stack[at] = 0;
    sync_with_test(0); /* Does not block; only resolves the PLT entries of read and write. */
    madvise(scratch_page, 1, MADV_DONTNEED);
}

static __attribute__((constructor)) void init_faults(void)
{
    scratch_page = (char *)mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!getenv("FAULTS"))
        return;
    faults = atoi(getenv("FAULTS"));
    prefault();
}

/* Starts a thread with a prefaulted stack. */
static inline pthread_t new_thread(void *(*function)(void *))
{
    const size_t size = 256 << 10;
    void *stack = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    pthread_attr_t attributes;
    pthread_t thread;
    CHECK(pthread_attr_init(&attributes) == 0 && pthread_attr_setstack(&attributes, stack, size) == 0);
    CHECK(pthread_create(&thread, &attributes, function, NULL) == 0);
    return thread;
}
