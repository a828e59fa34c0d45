/* The shortest process there is. */

void _start(void)
{
	__asm__ volatile("syscall" : : "a"(60), "D"(0));
}
