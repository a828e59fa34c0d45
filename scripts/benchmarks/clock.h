/* The clock of the workloads. Each reading is a mark for the plugin that counts instructions. */
#include <time.h>

static long long now(void)
{
    struct timespec time;
#ifdef __x86_64__
    /* The mark that count.c looks for. */
    __asm__ volatile("nopl 0x12345678(%rax)");
#endif
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
