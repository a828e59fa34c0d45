/* A service with a spike, for the guide. It keeps a quarter of a CPU busy for a minute, and a whole
 * one from second 35 to 42. */
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noipa))
#define WORK(milliseconds) for (clock_t end = clock() + (milliseconds) * (CLOCKS_PER_SEC / 1000); clock() < end;) \
    for (volatile int i = 0; i < 100000; i++)

NOINLINE static void serve_request(void) { WORK(25); }
NOINLINE static void rebuild_index(void) { WORK(75); }

int main(void)
{
    for (int tenths = 0; tenths < 600; tenths++) {
        serve_request();
        if (tenths >= 350 && tenths < 420)
            rebuild_index();
        else
            usleep(75000);
    }
}
