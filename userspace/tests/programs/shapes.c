/* Call stacks of known shapes. */
#include "work.h"
#include <signal.h>

FUNCTION void six(void) { COUNT(60000); }
FUNCTION void three(void) { COUNT(30000); }
FUNCTION void one(void) { COUNT(10000); }
FUNCTION void most(void) { six(); RETURN_HERE(); }
FUNCTION void rest(void) { three(); one(); RETURN_HERE(); }

FUNCTION void spin(void) { WORK(); }
FUNCTION void dive(int depth)
{
    if (depth > 1)
        dive(depth - 1);
    else
        spin();
    RETURN_HERE();
}

/* The stack is larger than a default copy of it would be with most profilers. */
FUNCTION void large(void)
{
    volatile char buffer[40000];
    for (unsigned i = 0; i < sizeof buffer; i++)
        buffer[i] = 0;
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

static volatile sig_atomic_t handled;
FUNCTION void handler(int signal) { spin(); handled = signal; }
FUNCTION void interrupted(void)
{
    signal(SIGALRM, handler);
    ualarm(20000, 0);
    while (!handled)
        ;
}

FUNCTION void ask_time(void)
{
    struct timespec now;
    WHILE_WORKING COUNT(20000) clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
}

FUNCTION void call_kernel(void) { WHILE_WORKING COUNT(2000) getppid(); }

#define INLINED static inline __attribute__((always_inline))
INLINED void inner(void) { WORK(); }
INLINED void middle(void) { inner(); spin(); RETURN_HERE(); }
FUNCTION void outer(void) { middle(); }

/* Every 2 ms by the clock, the first fifth is spent in one function. */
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
    MODE("shares") WHILE_WORKING COUNT(5) { most(); rest(); }
    MODE("spin") spin();
    MODE("dive") dive(atoi(argv[2]));
    MODE("large") large();
    MODE("sort") sort();
    MODE("signal") interrupted();
    MODE("vdso") ask_time();
    MODE("kernel") call_kernel();
    MODE("inline") outer();
    MODE("periodic") periodic();
    MODE("forever") for (say_ready();;) spin();
    return 0;
}
