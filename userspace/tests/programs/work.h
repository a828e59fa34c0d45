/* What the profiled programs are made of. Each takes a mode, and works for $WORK seconds a part. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Keeps its name and its frame. The alignment makes equal loops equally fast, even when emulated. */
#define FUNCTION __attribute__((noipa, aligned(256)))
/* After a call, keeps it from becoming a jump. */
#define RETURN_HERE() __asm__ volatile("")
#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))

/* These are macros so that their time belongs to the function that uses them. */
#define COUNT(n) for (volatile unsigned left = (n); left > 0; left--)
#define WHILE_WORKING for (double end = seconds(CLOCK_THREAD_CPUTIME_ID) + work(); seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
#define WORK() WHILE_WORKING COUNT(200000)
#define MODE(name) if (argc > 1 && strcmp(argv[1], name) == 0)

/* The machine code of a function that makes a frame and counts its argument down. */
#ifdef __aarch64__
#define LOOP_CODE(name) unsigned name[] = {0xa9bf7bfd, 0x910003fd, 0x71000400, 0x54ffffe1, 0xa8c17bfd, 0xd65f03c0}
#else
#define LOOP_CODE(name) unsigned char name[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xcf, 0x75, 0xfc, 0x5d, 0xc3}
#endif

static inline double work(void)
{
    return getenv("WORK") ? atof(getenv("WORK")) : 0.3;
}

static inline double seconds(clockid_t clock)
{
    struct timespec now;
    NEED(clock_gettime(clock, &now) == 0);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* Tells a test that it may attach. The alarm ends a program that the test has left behind. */
static inline void say_ready(void)
{
    alarm(600);
    puts("ready");
    fflush(stdout);
}
