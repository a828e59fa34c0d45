/* timed COMMAND..: prints a command's run time in ns, excluding idle time on the single CPU, and
 * discards its stdout. ASLR is disabled so that every run executes the same instructions. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/personality.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "clock.h"

/* When an icount guest idles on host file I/O, its clock jumps to the next timer, which may be
 * seconds away. This SCHED_IDLE spinner prevents idling, and its CPU time is subtracted. */
static pid_t start_filler(void)
{
    pid_t filler = fork();
    if (filler == 0)
        for (;;)
            ;
    sched_setscheduler(filler, SCHED_IDLE, &(struct sched_param){0});
    return filler;
}

static long long busy_time(clockid_t filler)
{
    struct timespec filled;
    clock_gettime(filler, &filled);
    return now() - filled.tv_sec * 1000000000LL - filled.tv_nsec;
}

int main(int argc, char **argv)
{
    int status = 1;
    clockid_t clock;
    pid_t filler = start_filler();
    if (filler < 0 || clock_getcpuclockid(filler, &clock) != 0)
        return 1;
    long long start = busy_time(clock);
    if (argc > 1 && fork() == 0) {
        if (personality(ADDR_NO_RANDOMIZE) >= 0 && freopen("/dev/null", "w", stdout))
            execvp(argv[1], argv + 1);
        _exit(127);
    }
    wait(&status);
    printf("%lld\n", busy_time(clock) - start);
    kill(filler, SIGKILL);
    return status != 0;
}
