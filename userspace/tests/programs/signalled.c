/* Prints each received signal's number until SIGRTMAX. Mode "own-pgrp" first moves to its own process group. */
#include "work.h"
#include <signal.h>

int main(int argc, char **argv)
{
    MODE("own-pgrp") CHECK(setpgid(0, 0) == 0);
    sigset_t all;
    sigfillset(&all);
    sigdelset(&all, SIGALRM);
    sigprocmask(SIG_BLOCK, &all, NULL);
    print_ready();
    for (int number; (number = sigwaitinfo(&all, NULL)) != SIGRTMAX; fflush(stdout))
        printf("%d\n", number);
}
