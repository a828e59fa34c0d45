/* timed COMMAND..: prints the nanoseconds that a command takes, and none of its output. Its
 * addresses are not randomised, so that it runs the same instructions every time. */
#include <stdio.h>
#include <sys/personality.h>
#include <sys/wait.h>
#include <unistd.h>

#include "clock.h"

int main(int argc, char **argv)
{
    int status = 1;
    long long start = now();
    if (argc > 1 && fork() == 0) {
        if (personality(ADDR_NO_RANDOMIZE) >= 0 && freopen("/dev/null", "w", stdout))
            execvp(argv[1], argv + 1);
        _exit(127);
    }
    wait(&status);
    printf("%lld\n", now() - start);
    return status != 0;
}
