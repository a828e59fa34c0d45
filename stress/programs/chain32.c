/* A 32-bit program that takes a page fault 100 frames deep, then spins with invalid frame pointers.
 * It has no libc, so it has no other frames. */

static char page[3 * 4096];

static void descend(int depth)
{
	if (depth)
		descend(depth - 1);
	else
		*(volatile char *)&page[4096 + 123] = 1;
}

void _start(void)
{
	static const unsigned garbage[] = { 1, 4, 0x7ffffffc, 0xfffffff8, 0xfffffffc, 0xffffffff };

	*(unsigned *)__builtin_frame_address(0) = 0;
	((unsigned *)__builtin_frame_address(0))[1] = 0;
	descend(99);
	for (unsigned i = 0; i < sizeof(garbage) / sizeof(*garbage); i++)
		__asm__ volatile("mov %%ebp, %%esi; mov %%esp, %%edi; mov %0, %%ebp; mov %0, %%esp;"
				 "mov $3000000, %%ecx; 1: loop 1b;"
				 "mov %%esi, %%ebp; mov %%edi, %%esp"
				 : : "a"(garbage[i]) : "ecx", "esi", "edi", "cc");
	__asm__ volatile("int $0x80" : : "a"(1), "b"(0));
}
