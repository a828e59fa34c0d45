/* Workloads that block on disk I/O, a sleep or a mutex. */
#include "work.h"
#include <fcntl.h>
#include <signal.h>

enum { PAGE = 4096 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

NOINLINE void touch(volatile char *memory, long pages)
{
    for (long page = 0; page < pages; page++)
        (void)memory[page * PAGE];
}

NOINLINE void read_all(int file)
{
    static char buffer[65536];
    for (off_t offset = 0; pread(file, buffer, sizeof buffer, offset) > 0; offset += sizeof buffer)
        ;
}

NOINLINE void long_sleep(void) { sleep(600); NO_TAIL_CALL(); }
NOINLINE void contend(void) { pthread_mutex_lock(&lock); NO_TAIL_CALL(); }

static volatile pid_t waiter_tid;
static volatile int waits_begun;

static long microseconds(void) { return seconds(CLOCK_MONOTONIC) * 1e6; }
static void ignore(int signal) { (void)signal; }

/* Waits twice, and prints an upper bound on each wait in microseconds. */
NOINLINE void *waiter(void *unused)
{
    waiter_tid = gettid();
    long start = microseconds();
    waits_begun = 1, long_sleep();
    long middle = microseconds();
    waits_begun = 2, contend();
    printf("%ld %ld\n", middle - start + 1, microseconds() - middle + 1);
    return unused;
}

/* Keeps the waiter off-CPU for 100 ms, and prints a lower bound on its wait in microseconds. */
static void keep_waiting(int wait)
{
    char path[64], call[16] = "running";
    /* /proc shows a system call number only once the thread is off-CPU. */
    while (waits_begun < wait || call[0] == 'r' || call[0] == '-') {
        usleep(1000);
        snprintf(path, sizeof path, "/proc/self/task/%d/syscall", waiter_tid);
        int file = waits_begun < wait ? -1 : open(path, O_RDONLY);
        CHECK(file < 0 || (read(file, call, sizeof call) > 0 && close(file) == 0));
    }
    long start = microseconds();
    usleep(100000);
    printf("%ld ", microseconds() - start - 1);
}

NOINLINE void hold_lock(void)
{
    signal(SIGUSR1, ignore);
    pthread_mutex_lock(&lock);
    pthread_t thread = new_thread(waiter);
    keep_waiting(1);
    pthread_kill(thread, SIGUSR1);
    keep_waiting(2);
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv)
{
    MODE("touch") { /* faults in every page of a file, without readahead */
        int file = open(argv[2], O_RDONLY);
        long size = lseek(file, 0, SEEK_END);
        char *memory = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
        CHECK(memory != MAP_FAILED && madvise(memory, size, MADV_RANDOM) == 0);
        touch(memory, size / PAGE);
    }
    MODE("fresh") { /* faults in new anonymous pages, in one burst */
        long pages = atol(argv[2]);
        char *memory = mmap(NULL, pages * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(memory != MAP_FAILED);
        madvise(memory, pages * PAGE, MADV_NOHUGEPAGE);
        sync_with_test(1);
        touch(memory, pages);
        sync_with_test(1);
    }
    MODE("read") read_all(open(argv[2], O_RDONLY));
    MODE("block") hold_lock();
    return 0;
}
