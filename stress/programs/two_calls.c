/* Alternates two system calls from two callers. One uses the fast entry and the other `int $0x80`,
 * so a sample's kernel frames determine its true caller. For each call it outputs the address of
 * the calling code (at most 256 bytes long) and the return address into its caller. */

#include "bare.h"

enum { AT_SYSINFO = 32 };

static struct { unsigned long long code, return_address; } calls[2];
static unsigned long vsyscall;

__attribute__((aligned(256))) static void by_fast_entry(void)
{
	calls[0].return_address = (unsigned long)__builtin_return_address(0);
#ifdef __x86_64__
	long number = GETPPID_64;

	__asm__ volatile("syscall" : "+a"(number) : : "rcx", "r11", "memory");
#else
	long number = GETPPID_32;

	__asm__ volatile("call *%1" : "+a"(number) : "m"(vsyscall), "c"(0) : "memory");
#endif
}

__attribute__((aligned(256))) static void by_int80(void)
{
	calls[1].return_address = (unsigned long)__builtin_return_address(0);
	int80(GETPID_32, 0, 0, 0);
}

__attribute__((aligned(256))) static void first_caller(void) { by_fast_entry(); }
static void second_caller(void) { by_int80(); }

void run(const unsigned long *stack)
{
	/* The auxiliary vector follows the arguments and the environment. */
	for (stack += *stack + 2; *stack++;)
		;
	for (; *stack; stack += 2)
		if (*stack == AT_SYSINFO)
			vsyscall = stack[1];
	calls[0].code = vsyscall ? vsyscall : (unsigned long)by_fast_entry;
	calls[1].code = (unsigned long)by_int80;
	for (int is_first = 1;; is_first = 0) {
		first_caller();
		second_caller();
		if (is_first)
			int80(WRITE_32, 1, calls, sizeof(calls));
	}
}
