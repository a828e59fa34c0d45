/* The workloads' `main`: PROGRAM ROUNDS [DEPTH [CPUS]] runs a fixed amount of work, split across
 * CPUS processes, and prints the elapsed nanoseconds. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "clock.h"

#define NOIPA __attribute__((noipa))
/* The counter is volatile so that leaf functions have a stack frame too. */
#define WORK(turns) for (volatile int left = (turns); left > 0; left--)

static void one_round(int depth);

static void move_to(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

int main(int argc, char **argv)
{
    int depth = argc > 2 ? atoi(argv[2]) : 0, cpus = argc > 3 ? atoi(argv[3]) : 1, cpu = cpus - 1;
    long long start = now();
    while (cpu > 0 && fork() != 0)
        cpu--;
    if (cpus > 1)
        move_to(cpu);
    for (long rounds = atol(argv[1]) / cpus; rounds > 0; rounds--)
        one_round(depth);
    while (wait(NULL) > 0)
        ;
    if (cpu == 0)
        printf("%lld\n", now() - start);
}
