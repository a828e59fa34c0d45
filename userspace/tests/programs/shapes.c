/* Workloads with known call stacks. */
#include "work.h"
#include <signal.h>
#include <sys/timerfd.h>

FUNCTION void six(void) { COUNT(6) STEP(50000); }
FUNCTION void three(void) { COUNT(3) STEP(50000); }
FUNCTION void one(void) { STEP(50000); }
FUNCTION void most(void) { six(); RETURN_HERE(); }
FUNCTION void rest(void) { three(); one(); RETURN_HERE(); }

FUNCTION void spin(void) { WORK(); }
FUNCTION void dive(int depth)
{
    if (depth > 1)
        dive(depth - 1);
    else
        prefault(), spin();
    RETURN_HERE();
}

/* This frame is larger than most profilers' default stack dump. */
FUNCTION void large(void)
{
    volatile char buffer[40000];
    for (unsigned i = 0; i < sizeof buffer; i++)
        buffer[i] = 0;
    prefault();
    spin();
    RETURN_HERE();
}

FUNCTION int order(const void *a, const void *b) { spin(); return a < b; }
FUNCTION void sort(void)
{
    int numbers[2] = {2, 1};
    qsort(numbers, 2, sizeof *numbers, order);
    RETURN_HERE();
}

/* When optimised, this faults at its first instruction. */
FUNCTION void interrupted(volatile char *nowhere) { *nowhere = 0; }
FUNCTION void handler(int signal) { spin(); _exit(signal != SIGSEGV); }

FUNCTION void ask_time(void) { WHILE_WORKING clock_gettime(CLOCK_MONOTONIC_COARSE, (void *)fresh_page()); }

/* Makes long system calls: an emulator may deliver IRQs only at the entry or exit of a short one. */
FUNCTION void call_kernel(void)
{
    enum { SIZE = 256 << 20 };
    static unsigned char resident[SIZE / 4096];
    void *memory = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    WHILE_WORKING NEED((faults ? mincore(memory, 1, (void *)fresh_page()) : mincore(memory, SIZE, resident)) == 0);
}

/* Makes many timers expire at once, so that the timer IRQ runs for a long time. */
FUNCTION void await_timers(void)
{
    enum { TIMERS = 500 };
    static int timers[TIMERS];
    for (int i = 0; i < TIMERS; i++)
        NEED((timers[i] = timerfd_create(CLOCK_MONOTONIC, 0)) >= 0);
    WHILE_WORKING {
        double due = seconds(CLOCK_MONOTONIC) + 0.05;
        struct itimerspec setting = {.it_value = {due, (due - (time_t)due) * 1e9}};
        for (int i = 0; i < TIMERS; i++)
            NEED(timerfd_settime(timers[i], TFD_TIMER_ABSTIME, &setting, NULL) == 0);
        while (seconds(CLOCK_MONOTONIC) < due)
            COUNT(200000);
    }
}

#define INLINED static inline __attribute__((always_inline))
INLINED void inner(void) { WORK(); }
INLINED void middle(void) { inner(); spin(); RETURN_HERE(); }
FUNCTION void outer(void) { middle(); }

/* Spends the first fifth of every 2 ms of wall time in `fifth`, to expose lockstep sampling. */
FUNCTION void fifth(double until) { while (seconds(CLOCK_MONOTONIC) < until) COUNT(500); }
FUNCTION void others(double until) { while (seconds(CLOCK_MONOTONIC) < until) COUNT(500); }
FUNCTION void periodic(void)
{
    for (double start = seconds(CLOCK_MONOTONIC), end = start + work(); start < end; start += 0.002) {
        fifth(start + 0.0004);
        others(start + 0.002);
    }
}

int main(int argc, char **argv)
{
    MODE("shares") WHILE_WORKING { most(); rest(); }
    MODE("spin") spin();
    MODE("dive") dive(atoi(argv[2]));
    MODE("large") large();
    MODE("sort") sort();
    MODE("signal") signal(SIGSEGV, handler), interrupted(NULL);
    MODE("vdso") seconds(CLOCK_MONOTONIC_COARSE), ask_time();
    MODE("kernel") call_kernel();
    MODE("timers") say_ready(), await_timers();
    MODE("inline") outer();
    MODE("periodic") periodic();
    MODE("forever") setenv("WORK", "inf", 1), say_ready(), spin();
    return 0;
}
