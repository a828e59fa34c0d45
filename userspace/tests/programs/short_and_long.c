/* Does the same work in many threads shorter than a sampling period, and in one long-lived thread. */
#include "work.h"
#include <pthread.h>

enum { THREADS = 20 };
static unsigned iterations;

NOINLINE void *in_short_threads(void *unused) { REPEAT(iterations); return unused; }
NOINLINE void in_long_thread(void) { REPEAT(iterations); }

/* The argument is the seconds of work in each short thread. */
int main(int argc, char **argv)
{
    CHECK(argc == 2);
    /* Calibrate on the fastest run, since a busy host can delay any of them. */
    double fastest = 1e9;
    iterations = 20000;
    for (int try = 0; try < 5; try++) {
        double began = seconds(CLOCK_THREAD_CPUTIME_ID);
        in_long_thread();
        double taken = seconds(CLOCK_THREAD_CPUTIME_ID) - began;
        fastest = taken < fastest ? taken : fastest;
    }
    iterations *= atof(argv[1]) / fastest;
    WHILE_WORKING {
        for (int i = 0; i < THREADS; i++) {
            pthread_t thread;
            CHECK(pthread_create(&thread, NULL, in_short_threads, NULL) == 0);
            pthread_join(thread, NULL);
        }
        for (int i = 0; i < THREADS; i++)
            in_long_thread();
    }
}
