/* Takes a page fault ten calls deep in `descend`. Outputs that function's file offset, the fault
 * address and the innermost return address, which a uretprobe may have replaced. */

#include "bare.h"

extern char __executable_start;
static char pages[3 * 4096];
static unsigned long long output[3];

static void descend(int depth)
{
	if (depth) {
		descend(depth - 1);
		return;
	}
	*(volatile char *)&pages[4096] = 1;
	output[1] = (unsigned long)&pages[4096];
	output[2] = (unsigned long)__builtin_return_address(0);
}

void run(void)
{
	output[0] = (char *)descend - &__executable_start;
	descend(9);
	int80(WRITE_32, 1, output, sizeof(output));
	int80(EXIT_32, 0, 0, 0);
}
