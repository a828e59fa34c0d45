/* About 100 ms of work in two functions, with a planted regression. Modes:
 *   same | cpu (15% more time, all in `parse`) | sleep (20 ms in `back_off`) | syscalls (in `poll_status`)
 *   parallel: the same work in each of two processes
 *   load: no work, but bursts of spinning for ever, to keep the machine unevenly busy */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa, aligned(256)))
#define WORK(rounds) for (long left = (rounds); left > 0; left--) state = state * 6364136223846793005 + (state >> 29)
enum { ROUNDS = 70000000 };
static unsigned long state = 1;

NOINLINE static void parse(long rounds) { WORK(rounds); }
NOINLINE static void render(long rounds) { WORK(rounds); }
NOINLINE static void back_off(void) { usleep(20000); }

NOINLINE static void poll_status(void)
{
    struct stat status;
    for (int i = 0; i < 50000; i++)
        stat("/proc/self/status", &status);
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "same";
    for (srand(getpid()); strcmp(mode, "load") == 0; usleep(rand() % 200000))
        render(rand() % (4 * ROUNDS));
    if (strcmp(mode, "parallel") == 0)
        fork();
    parse(ROUNDS * (strcmp(mode, "cpu") == 0 ? 0.55 : 0.4));
    render(ROUNDS * 0.6);
    if (strcmp(mode, "sleep") == 0)
        back_off();
    if (strcmp(mode, "syscalls") == 0)
        poll_status();
    wait(NULL);
    return state == 0;
}
