/* A program that exits immediately. */

void _start(void)
{
#ifdef __aarch64__
	__asm__ volatile("mov x8, 93; mov x0, 0; svc 0");
#else
	__asm__ volatile("syscall" : : "a"(60), "D"(0));
#endif
}
