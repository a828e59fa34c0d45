/* Stacks without frame pointers that do not fit in the stack copy (the user stack bytes that a sample holds). */
#pragma GCC optimize("omit-frame-pointer")
#include "work.h"
#include <signal.h>

NOINLINE void spin(void) { WORK(); }

/* 32 of these frames are 2 MB. */
NOINLINE void huge(int depth)
{
    volatile char locals[65536];
    for (unsigned at = 0; at < sizeof locals; at += 2048)
        locals[at] = 0;
    if (depth > 1)
        huge(depth - 1);
    else
        prefault(), spin();
    (void)locals[0];
}

/* This frame fits in a stack copy, but one of its pages is not resident. */
NOINLINE void sparse(void)
{
    size_t page = getpagesize();
    volatile char locals[16384];
    prefault();
    CHECK(madvise((void *)(((size_t)locals + page) & -page), page, MADV_DONTNEED) == 0);
    spin();
    NO_TAIL_CALL();
}

NOINLINE void handler(int signal) { prefault(); spin(); (void)signal; NO_TAIL_CALL(); }
NOINLINE void interrupted(void)
{
    stack_t stack = {.ss_sp = malloc(1 << 20), .ss_size = 1 << 20};
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    CHECK(sigaltstack(&stack, NULL) == 0 && sigaction(SIGUSR1, &action, NULL) == 0);
    raise(SIGUSR1);
    NO_TAIL_CALL();
}

NOINLINE void nap(void) { usleep(1000); NO_TAIL_CALL(); }
NOINLINE void huge_frame_naps(void)
{
    volatile char locals[1 << 20];
    locals[0] = 0;
    REPEAT(200)
        nap();
    (void)locals[0];
}

int main(int argc, char **argv)
{
    MODE("huge") huge(32);
    MODE("sparse") sparse();
    MODE("signal") interrupted();
    MODE("naps") huge_frame_naps();
    return 0;
}
