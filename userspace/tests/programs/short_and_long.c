/* Does the same work in many threads shorter than a sampling period, and in one long-lived thread. */
#include "work.h"
#include <pthread.h>

enum { THREADS = 20 };
static unsigned turns;

FUNCTION void *in_short_threads(void *unused) { COUNT(turns); return unused; }
FUNCTION void in_long_thread(void) { COUNT(turns); }

/* The argument is the seconds of work in each short thread. */
int main(int argc, char **argv)
{
    NEED(argc == 2);
    /* Calibrate on the fastest run, since a busy host can delay any of them. */
    double fastest = 1e9;
    turns = 20000;
    for (int try = 0; try < 5; try++) {
        double began = seconds(CLOCK_THREAD_CPUTIME_ID);
        in_long_thread();
        double taken = seconds(CLOCK_THREAD_CPUTIME_ID) - began;
        fastest = taken < fastest ? taken : fastest;
    }
    turns *= atof(argv[1]) / fastest;
    WHILE_WORKING {
        for (int i = 0; i < THREADS; i++) {
            pthread_t thread;
            NEED(pthread_create(&thread, NULL, in_short_threads, NULL) == 0);
            pthread_join(thread, NULL);
        }
        for (int i = 0; i < THREADS; i++)
            in_long_thread();
    }
}
