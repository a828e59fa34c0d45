/* Support for 32-bit and 64-bit x86 programs without libc. Their data is below 4 GB. */

enum { EXIT_32 = 1, WRITE_32 = 4, GETPID_32 = 20, GETPPID_32 = 64, GETPPID_64 = 110 };

static inline __attribute__((always_inline)) void int80(int number, long first, const void *second, long third)
{
	__asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
}

/* Ends the frame-pointer chain, and calls `run` with the initial stack pointer. */
#ifdef __x86_64__
__asm__(".globl _start; _start: xor %ebp, %ebp; mov %rsp, %rdi; call run");
#else
__asm__(".globl _start; _start: xor %ebp, %ebp; push %esp; call run");
#endif
