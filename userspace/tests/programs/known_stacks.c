/* Workloads with known call stacks. In the mode "shares", `six`, `three` and `one` do that many tenths of the work. */
#include "work.h"
#include <signal.h>
#include <sys/timerfd.h>

NOINLINE void six(void) { REPEAT(6) FAULT_OR_SPIN(50000); }
NOINLINE void three(void) { REPEAT(3) FAULT_OR_SPIN(50000); }
NOINLINE void one(void) { FAULT_OR_SPIN(50000); }
NOINLINE void most(void) { six(); NO_TAIL_CALL(); }
NOINLINE void rest(void) { three(); one(); NO_TAIL_CALL(); }

NOINLINE void spin(void) { WORK(); }
NOINLINE void recurse(int depth)
{
    if (depth > 1)
        recurse(depth - 1);
    else
        prefault(), spin();
    NO_TAIL_CALL();
}

/* This frame is larger than most profilers' default stack copy. */
NOINLINE void large(void)
{
    volatile char buffer[40000];
    for (unsigned i = 0; i < sizeof buffer; i++)
        buffer[i] = 0;
    prefault();
    spin();
    NO_TAIL_CALL();
}

NOINLINE int compare_ints(const void *a, const void *b) { spin(); return a < b; }
NOINLINE void sort(void)
{
    int numbers[2] = {2, 1};
    qsort(numbers, 2, sizeof *numbers, compare_ints);
    NO_TAIL_CALL();
}

/* When optimised, this function faults at its first instruction. */
NOINLINE void interrupted(volatile char *nowhere) { *nowhere = 0; }
NOINLINE void handler(int signal) { spin(); _exit(signal != SIGSEGV); }

NOINLINE void read_clock(void) { WHILE_WORKING clock_gettime(CLOCK_MONOTONIC_COARSE, (void *)fresh_page()); }

/* Makes long system calls: an emulator may deliver IRQs only at the entry or exit of a short one. */
NOINLINE void call_kernel(void)
{
    enum { SIZE = 256 << 20 };
    static unsigned char resident[SIZE / 4096];
    void *memory = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    WHILE_WORKING CHECK((faults ? mincore(memory, 1, (void *)fresh_page()) : mincore(memory, SIZE, resident)) == 0);
}

/* Makes many timers expire at once, so that the timer IRQ runs for a long time. */
NOINLINE void await_timers(void)
{
    enum { TIMERS = 500 };
    static int timers[TIMERS];
    for (int i = 0; i < TIMERS; i++)
        CHECK((timers[i] = timerfd_create(CLOCK_MONOTONIC, 0)) >= 0);
    WHILE_WORKING {
        double due = seconds(CLOCK_MONOTONIC) + 0.05;
        struct itimerspec setting = {.it_value = {due, (due - (time_t)due) * 1e9}};
        for (int i = 0; i < TIMERS; i++)
            CHECK(timerfd_settime(timers[i], TFD_TIMER_ABSTIME, &setting, NULL) == 0);
        while (seconds(CLOCK_MONOTONIC) < due)
            REPEAT(200000);
    }
}

#define INLINED static inline __attribute__((always_inline))
INLINED void inner(void) { WORK(); }
INLINED void middle(void) { inner(); spin(); NO_TAIL_CALL(); }
NOINLINE void outer(void) { middle(); }

/* Spends the first fifth of every 2 ms of wall time in `fifth`, to expose sampling in lockstep with the work. */
NOINLINE void fifth(double until) { while (seconds(CLOCK_MONOTONIC) < until) REPEAT(500); }
NOINLINE void others(double until) { while (seconds(CLOCK_MONOTONIC) < until) REPEAT(500); }
NOINLINE void periodic(void)
{
    for (double start = seconds(CLOCK_MONOTONIC), end = start + work_seconds(); start < end; start += 0.002) {
        fifth(start + 0.0004);
        others(start + 0.002);
    }
}

int main(int argc, char **argv)
{
    MODE("shares") WHILE_WORKING { most(); rest(); }
    MODE("spin") spin();
    MODE("recurse") recurse(atoi(argv[2]));
    MODE("large") large();
    MODE("sort") sort();
    MODE("signal") signal(SIGSEGV, handler), interrupted(NULL);
    MODE("vdso") seconds(CLOCK_MONOTONIC_COARSE), read_clock();
    MODE("kernel") call_kernel();
    MODE("timers") print_ready(), await_timers();
    MODE("inline") outer();
    MODE("periodic") periodic();
    MODE("forever") setenv("WORK", "inf", 1), print_ready(), spin();
    return 0;
}
