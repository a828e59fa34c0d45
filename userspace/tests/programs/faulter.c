/* Takes an exact number of page faults in `touch`, all on one CPU.
 *
 *   once PAGES         touches PAGES pages
 *   serve PAGES [KB]   does the same, prints "ready", then acknowledges each input byte: `t` touches the
 *                      pages with KB of stack in use, `s` spins. It takes no other page faults meanwhile.
 */
#include "work.h"
#include <alloca.h>
#include <sched.h>
#include <sys/mman.h>

static char *memory;
static long pages, page_size;

NOINLINE void touch(volatile char *start, long count, long step)
{
    for (long page = 0; page < count; page++)
        (void)start[page * step];
    NO_TAIL_CALL();
}

/* Prefaults the code and the stack that `touch` will use. */
NOINLINE void prefault_touch(void)
{
    volatile char stack[256];
    stack[0] = stack[sizeof stack - 1] = *(volatile char *)touch;
}

NOINLINE void touch_all(long stack_bytes)
{
    volatile char *stack = alloca(stack_bytes + 1);
    for (long at = 0; at <= stack_bytes; at += 1024)
        stack[at] = 1;
    CHECK(madvise(memory, pages * page_size, MADV_DONTNEED) == 0);
    prefault_touch();
    touch(memory, pages, page_size);
    NO_TAIL_CALL();
}

NOINLINE void spin(double time)
{
    for (double end = seconds(CLOCK_THREAD_CPUTIME_ID) + time; seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
        REPEAT(20000);
}

int main(int argc, char **argv)
{
    /* Pin to one CPU, since each CPU's counter counts towards the period separately. */
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    CHECK(argc > 2 && sched_setaffinity(0, sizeof one, &one) == 0);
    pages = atol(argv[2]);
    page_size = sysconf(_SC_PAGESIZE);
    memory = mmap(NULL, pages * page_size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    madvise(memory, pages * page_size, MADV_NOHUGEPAGE);
    long stack_bytes = argc > 3 ? atol(argv[3]) << 10 : 0;
    touch_all(stack_bytes);
    MODE("serve") {
        double time = work_seconds();
        char request;
        spin(0.001);
        CHECK(read(0, &request, 0) == 0 && write(1, "ready\n", 6) == 6);
        while (read(0, &request, 1) == 1) {
            if (request == 't')
                touch_all(stack_bytes);
            else
                spin(time);
            CHECK(write(1, "\n", 1) == 1);
        }
    }
    return 0;
}
