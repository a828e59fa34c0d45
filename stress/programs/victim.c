/* Waits for a line on stdin, then spins briefly in the function NAME. With the argument "jit" it
 * spins in JIT code; with "short" it only maps memory for JIT code and exits; with a path it maps
 * that file as code, spins in its first bytes, then truncates it. */

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef __aarch64__
/* mov w0, 0x100000; 1: subs w0, w0, 1; b.ne 1b; ret */
static const char loop[] = "\x00\x02\xa0\x52\x00\x04\x00\x71\xe1\xff\xff\x54\xc0\x03\x5f\xd6";
#else
/* mov ecx, 1000000; 1: dec ecx; jnz 1b; ret */
static const char loop[] = "\xb9\x40\x42\x0f\x00\xff\xc9\x75\xfc\xc3";
#endif

static void NAME(void)
{
	for (volatile int i = 0; i < 1000000; i++)
		continue;
}

int main(int argc, char **argv)
{
	void (*spin)(void) = NAME;
	void *address = (void *)0x10000000;
	int file = -1;
	char byte;

	if (argc > 1) {
		int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;

		if (argv[1][0] == '/') {
			file = open(argv[1], O_RDWR);
			flags = MAP_FIXED | MAP_SHARED;
		}
		if (mmap(address, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, flags, file, 0) != address)
			return 1;
		if (!strcmp(argv[1], "short"))
			return 0;
		spin = memcpy(address, loop, sizeof(loop));
		__builtin___clear_cache(address, (char *)address + sizeof(loop));
	}
	if (read(0, &byte, 1) != 1)
		return 1;
	for (clock_t end = clock() + CLOCKS_PER_SEC / 3; clock() < end;)
		spin();
	return file >= 0 && ftruncate(file, 0);
}
