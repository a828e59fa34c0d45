/* Programs that wait: for the disk, for time to pass and for a lock. */
#include "work.h"
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

enum { PAGE = 4096 };
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

FUNCTION void touch(volatile char *memory, long pages)
{
    for (long page = 0; page < pages; page++)
        (void)memory[page * PAGE];
}

FUNCTION void read_all(int file)
{
    static char buffer[65536];
    for (off_t offset = 0; pread(file, buffer, sizeof buffer, offset) > 0; offset += sizeof buffer)
        ;
}

FUNCTION void doze(void) { usleep(300000); RETURN_HERE(); }
FUNCTION void contend(void) { pthread_mutex_lock(&lock); RETURN_HERE(); }

/* It prints how long each wait really took, which on a busy machine is longer than asked for. */
FUNCTION void *waiter(void *unused)
{
    double start = seconds(CLOCK_MONOTONIC);
    doze();
    double middle = seconds(CLOCK_MONOTONIC);
    contend();
    printf("%f %f\n", middle - start, seconds(CLOCK_MONOTONIC) - middle);
    return unused;
}

int main(int argc, char **argv)
{
    MODE("touch") {
        int file = open(argv[2], O_RDONLY);
        long size = lseek(file, 0, SEEK_END);
        char *memory = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
        NEED(memory != MAP_FAILED && madvise(memory, size, MADV_RANDOM) == 0);
        touch(memory, size / PAGE);
    }
    MODE("fresh") {
        long pages = atol(argv[2]);
        char *memory = mmap(NULL, pages * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        NEED(memory != MAP_FAILED);
        madvise(memory, pages * PAGE, MADV_NOHUGEPAGE);
        touch(memory, pages);
    }
    MODE("read") read_all(open(argv[2], O_RDONLY));
    MODE("block") {
        pthread_t thread;
        pthread_mutex_lock(&lock);
        NEED(pthread_create(&thread, NULL, waiter, NULL) == 0);
        sleep(1);
        pthread_mutex_unlock(&lock);
        pthread_join(thread, NULL);
    }
    return 0;
}
