/* Workloads that are hard to sample: short-lived, blocked or constantly switching threads. */
#include "work.h"
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { PAGE = 4096 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int requests[2], replies[2]; /* pipes */

NOINLINE void *spin_briefly(void *unused)
{
    double end = seconds(CLOCK_THREAD_CPUTIME_ID) + 0.0002;
    while (seconds(CLOCK_THREAD_CPUTIME_ID) < end)
        REPEAT(1000);
    return unused;
}

NOINLINE void *spin_steadily(void *unused) { WORK(); return unused; }
NOINLINE void *stuck_on_lock(void *unused) { pthread_mutex_lock(&lock); NO_TAIL_CALL(); return unused; }
NOINLINE void *stuck_in_sleep(void *unused) { sleep(600); NO_TAIL_CALL(); return unused; }
NOINLINE void stuck_in_read(void) { char byte; CHECK(read(requests[0], &byte, 1) == 1); }

NOINLINE void *answer(void *unused)
{
    for (char byte; read(requests[0], &byte, 1) == 1;)
        CHECK(write(replies[1], &byte, 1) == 1);
    return unused;
}

/* The half of the "halves" mode that takes all the page faults. Both halves use equal CPU time. */
NOINLINE void faulting(void)
{
    WHILE_WORKING {
        char *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *(volatile char *)page = 1;
        munmap(page, PAGE);
        REPEAT(20000);
    }
}

static pthread_t start(void *(*function)(void *))
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, function, NULL) == 0);
    return thread;
}

static void map_code(int times)
{
    for (int i = 0; i < times; i++)
        munmap(mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), PAGE);
}

static void stay_on_one_cpu(void)
{
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
}

/* Prints in ns the CPU time of this process (minus `since`, in seconds) and of its children. */
static void print_cpu_time(double since)
{
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    double used = seconds(CLOCK_PROCESS_CPUTIME_ID) - since;
    printf("%.0f\n", 1e9 * (used + children.ru_utime.tv_sec + children.ru_stime.tv_sec)
                         + 1e3 * (children.ru_utime.tv_usec + children.ru_stime.tv_usec));
    fflush(stdout);
}

/* Starts a sleeping thread, then runs the workload once per line of input. */
static void work_on_demand(void)
{
    start(stuck_in_sleep);
    for (print_ready(); getchar() != EOF;) {
        double since = seconds(CLOCK_PROCESS_CPUTIME_ID);
        spin_steadily(NULL);
        print_cpu_time(since);
    }
}

int main(int argc, char **argv)
{
    double since = seconds(CLOCK_PROCESS_CPUTIME_ID);
    CHECK(pipe(requests) == 0 && pipe(replies) == 0);
    MODE("threads") for (int i = 0; i < atoi(argv[2]); i++)
        pthread_join(start(spin_briefly), NULL);
    MODE("children") for (int i = 0; i < atoi(argv[2]); i++) {
        if (fork() == 0) {
            for (int j = 0; j < 8; j++)
                spin_briefly(NULL);
            _exit(0);
        }
        wait(NULL);
    }
    /* Each child's only work is freeing its copy of the page tables. */
    MODE("teardown") {
        enum { SIZE = 128 << 20 };
        char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(memory, SIZE, MADV_NOHUGEPAGE);
        memset(memory, 1, SIZE);
        for (int i = 0; i < atoi(argv[2]); i++) {
            if (fork() == 0)
                _exit(0);
            wait(NULL);
        }
    }
    MODE("halves") { /* half of the CPU time in a page-faulting loop, half spinning */
        faulting();
        spin_steadily(NULL);
    }
    MODE("kernel") {
        struct rusage usage;
        do
            getrusage(RUSAGE_SELF, &usage);
        while (usage.ru_stime.tv_sec == 0 && usage.ru_stime.tv_usec < 50000);
    }
    MODE("on-demand") work_on_demand();
    MODE("maps") map_code(atoi(argv[2]));
    /* On EOF, a child with JIT code overflows the recorder's side-band ring, so that its exit record is lost. */
    MODE("vanish") {
        if (fork() == 0) {
            stay_on_one_cpu();
            mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            print_ready();
            getchar();
            for (int i = 0; i < 30000; i++)
                prctl(PR_SET_NAME, "again");
            _exit(0);
        }
        wait(NULL);
        print_ready();
        pause();
    }
    /* The kernel frees the pipes in a softirq, which runs after the CPU has gone idle. */
    MODE("deferred") WHILE_WORKING {
        for (int i = 0, ends[2]; i < 50; i++)
            CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && close(ends[1]) == 0);
        usleep(20000);
    }
    MODE("ping-pong") { /* two threads on one CPU wake each other through pipes */
        stay_on_one_cpu();
        start(answer);
        char byte = 0;
        WHILE_WORKING for (int i = 0; i < 20; i++)
            CHECK(write(requests[1], &byte, 1) == 1 && read(replies[0], &byte, 1) == 1);
    }
    MODE("hang") { /* three threads block: on a mutex, in sleep and in read */
        pthread_mutex_lock(&lock);
        start(stuck_on_lock);
        start(stuck_in_sleep);
        print_ready();
        stuck_in_read();
    }
    MODE("parent") {
        if (fork() == 0) {
            work_on_demand();
            _exit(0);
        }
        wait(NULL);
    }
    print_cpu_time(since);
    return 0;
}
