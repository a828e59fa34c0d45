/* The `main` of a workload: PROGRAM ROUNDS [DEPTH] does fixed work and prints its nanoseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define APART __attribute__((noipa))
/* The counter is in memory so that a leaf has a frame too. */
#define WORK(turns) for (volatile int left = (turns); left > 0; left--)

static void one_round(int depth);

static long long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int main(int argc, char **argv)
{
    int depth = argc > 2 ? atoi(argv[2]) : 0;
    long long start = now();
    for (long rounds = atol(argv[1]); rounds > 0; rounds--)
        one_round(depth);
    printf("%lld\n", now() - start);
}
