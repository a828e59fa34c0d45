/* The workloads' clock. Each call also executes a marker for count.c, the QEMU plugin. */
#include <time.h>

static long long now(void)
{
    struct timespec time;
#ifdef __x86_64__
    __asm__ volatile("nopl 0x12345678(%rax)");
#endif
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
