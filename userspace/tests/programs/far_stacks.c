/* Stacks without frame pointers that a user stack dump cannot capture in full. */
#pragma GCC optimize("omit-frame-pointer")
#include "work.h"
#include <signal.h>

FUNCTION void spin(void) { WORK(); }

/* 32 of these frames are 2 MB. */
FUNCTION void wide(int depth)
{
    volatile char locals[65536];
    for (unsigned at = 0; at < sizeof locals; at += 2048)
        locals[at] = 0;
    if (depth > 1)
        wide(depth - 1);
    else
        prefault(), spin();
    (void)locals[0];
}

/* This frame fits in a stack dump, but one of its pages is not resident. */
FUNCTION void sparse(void)
{
    size_t page = getpagesize();
    volatile char locals[16384];
    prefault();
    NEED(madvise((void *)(((size_t)locals + page) & -page), page, MADV_DONTNEED) == 0);
    spin();
    RETURN_HERE();
}

FUNCTION void handler(int signal) { prefault(); spin(); (void)signal; RETURN_HERE(); }
FUNCTION void interrupted(void)
{
    stack_t stack = {.ss_sp = malloc(1 << 20), .ss_size = 1 << 20};
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    NEED(sigaltstack(&stack, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    raise(SIGUSR1);
    RETURN_HERE();
}

FUNCTION void nap(void) { usleep(1000); RETURN_HERE(); }
FUNCTION void wide_naps(void)
{
    volatile char locals[1 << 20];
    locals[0] = 0;
    COUNT(200)
        nap();
    (void)locals[0];
}

int main(int argc, char **argv)
{
    MODE("wide") wide(32);
    MODE("sparse") sparse();
    MODE("signal") interrupted();
    MODE("naps") wide_naps();
    return 0;
}
