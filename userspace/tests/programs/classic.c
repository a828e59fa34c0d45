/*
 * A client of the classic (sysprof 1.x) ABI, written from its description without the project's header.
 * Builds as 64-bit and as 32-bit.
 *
 *   classic           prints its return addresses, then spins three calls deep
 *   classic PROGRAM   runs PROGRAM, another build of this file, and checks its traces
 */
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct trace {
	int32_t pid, truncated, n_addresses;
	uint64_t addresses[512] __attribute__((aligned(8)));
};

struct area {
	uint32_t head;
	struct trace traces[256];
};

_Static_assert(sizeof(struct trace) == 4112, "the size of a trace");
_Static_assert(sizeof(struct area) == 1052680, "the size of the area");

enum { DEPTH = 3, N_TRACES = 300 };

#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

static volatile int forever = 1;

#define PRINT(address) printf("%" PRIuPTR "\n", (uintptr_t)(address))

__attribute__((noipa)) static void inner(void)
{
	PRINT(__builtin_return_address(0));
	PRINT(inner);
	fflush(stdout);
	while (forever)
		;
}

__attribute__((noipa)) static void middle(void)
{
	PRINT(__builtin_return_address(0));
	inner();
	forever = 0;
}

__attribute__((noipa)) static void outer(void)
{
	PRINT(__builtin_return_address(0));
	middle();
	forever = 0;
}

static pid_t child;

static void end_child(void)
{
	kill(child, SIGKILL);
}

/* Starts `program` and reads its return addresses, innermost first, and its spinning function's address. */
static void start(const char *program, uint64_t returns[DEPTH], uint64_t *function)
{
	int ends[2];

	REQUIRE(pipe(ends) == 0 && (child = fork()) >= 0);
	if (child == 0) {
		dup2(ends[1], 1);
		execl(program, program, (char *)NULL);
		_exit(1);
	}
	atexit(end_child);
	close(ends[1]);
	FILE *from = fdopen(ends[0], "r");
	for (int i = DEPTH - 1; i >= 0; i--)
		REQUIRE(fscanf(from, "%" SCNu64, &returns[i]) == 1);
	REQUIRE(fscanf(from, "%" SCNu64, function) == 1);
}

int main(int argc, char **argv)
{
	uint64_t returns[DEPTH], function;
	unsigned current = 0, n_correct = 0, n_elsewhere = 0;
	char byte;

	if (argc < 2) {
		outer();
		return 0;
	}
	start(argv[1], returns, &function);
	struct pollfd device = { open("/dev/sysprof-trace", O_RDONLY), POLLIN | POLLRDNORM, 0 };
	REQUIRE(device.fd >= 0);
	const struct area *area = mmap(NULL, sizeof(*area), PROT_READ, MAP_SHARED, device.fd, 0);
	REQUIRE(area != MAP_FAILED);

	while (n_correct < N_TRACES) {
		REQUIRE(poll(&device, 1, 60000) == 1 && device.revents == (POLLIN | POLLRDNORM));
		REQUIRE(read(device.fd, &byte, 1) == 0);
		unsigned head = __atomic_load_n(&area->head, __ATOMIC_ACQUIRE);
		REQUIRE(head < 256);
		for (; current != head; current = (current + 1) % 256) {
			const struct trace *trace = &area->traces[current];
			if (trace->pid != child)
				continue;
			int in_kernel = trace->addresses[0] == 1;
			const uint64_t *user = trace->addresses + in_kernel;
			/* The child may still be returning from fflush. */
			if (user[0] - function > 256) {
				REQUIRE(++n_elsewhere < N_TRACES / 10);
				continue;
			}
			REQUIRE(!trace->truncated && trace->n_addresses > in_kernel + DEPTH);
			for (int i = 0; i < DEPTH; i++)
				REQUIRE(user[1 + i] == returns[i]);
			n_correct++;
		}
	}
	printf("%d correct traces, read by a %zu-bit program\n", N_TRACES, 8 * sizeof(void *));
	return 0;
}
