// Spins for the given CPU seconds, three quarters in `hot` and one in `warm`, then naps 0.2 s.
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define SPIN(rounds) for (volatile int i = 0; i < (rounds); i++) {}

__attribute__((noipa)) void hot(void) { SPIN(3 * 41234) }
__attribute__((noipa)) void warm(void) { SPIN(41234) }
__attribute__((noipa)) void nap(void) { usleep(200000); SPIN(1) }

int main(int argc, char **argv)
{
	double seconds = argc > 1 ? atof(argv[1]) : 0.3;

	while (clock() < seconds * CLOCKS_PER_SEC) {
		hot();
		warm();
	}
	nap();
}
