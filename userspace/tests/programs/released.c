/*
 * ABI compatibility check, built against the header of release 0.1.0. Configures the device to sample this
 * program's page faults, and checks each trace (ring slot). Must work with every later kernel module.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../shared-abi/tests/released/sysprof.h"

#define PAGE ((size_t)getpagesize())
enum { FAULTS = 20, PAGE_FAULT_EVENT = 2, STACK_BYTES = 256 };

#define REQUIRE(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
			exit(1); \
		} \
	} while (0)

/* Faults on `page` and returns its own return address, which is the trace's second entry. */
__attribute__((noipa)) static uintptr_t touch(volatile char *page)
{
	/* Taking the frame address forces a frame pointer even in a leaf. */
	*page = (uintptr_t)__builtin_frame_address(0);
	return (uintptr_t)__builtin_return_address(0);
}

int main(void)
{
	char *pages = mmap(NULL, (FAULTS + 2) * PAGE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	int device = open(SYSPROF_DEVICE, O_RDONLY), found = 0;
	uint32_t tid = syscall(SYS_gettid);
	uintptr_t caller = 0;

	REQUIRE(pages != MAP_FAILED && device >= 0);

	/* Put a guard page right after the struct, to catch the module accessing beyond its size. */
	char *guard = pages + (FAULTS + 1) * PAGE;
	SysprofConfig *config = (SysprofConfig *)guard - 1;

	REQUIRE(mprotect(guard, PAGE, PROT_NONE) == 0);
	*config = (SysprofConfig){
		.size = sizeof(*config),
		.version = SYSPROF_ABI_VERSION,
		.stack_bytes = STACK_BYTES,
		.n_threads = 1,
		.threads = (uintptr_t)&tid,
		.n_events = 1,
		.events = { { .kind = SYSPROF_KIND_SOFTWARE, .config = PAGE_FAULT_EVENT, .period = 1 } },
	};
	REQUIRE(ioctl(device, SYSPROF_IOCTL_CONFIGURE, config) == 0);
	REQUIRE(config->size == sizeof(*config) && config->flags == 0);
	REQUIRE(ioctl(device, SYSPROF_IOCTL_START) == 0);
	for (int page = 0; page < FAULTS; page++)
		caller = touch(pages + page * PAGE);
	REQUIRE(ioctl(device, SYSPROF_IOCTL_STOP) == 0);

	for (uint32_t cpu = 0; cpu < config->n_cpus; cpu++) {
		const char *ring = mmap(NULL, config->ring_bytes, PROT_READ, MAP_SHARED, device,
					cpu * config->ring_bytes);
		const SysprofMmapArea *area = (const void *)ring;
		const SysprofRingControl *control = (const void *)(ring + SYSPROF_CONTROL_OFFSET);

		REQUIRE(ring != MAP_FAILED && control->produced <= SYSPROF_N_TRACES);
		REQUIRE(control->reserved[0] == 0);
		for (uint64_t n = 0; n < control->produced; n++) {
			const SysprofSample *sample = &control->samples[n];
			const uintptr_t *stack = (const void *)(ring + SYSPROF_PAYLOAD_OFFSET + sample->payload);

			if (sample->data_address - (uintptr_t)pages >= FAULTS * PAGE)
				continue;
			REQUIRE(sample->tid == tid && sample->sequence == n + 1);
			REQUIRE((sample->flags & ~SYSPROF_SAMPLE_32_BIT) == 0);
			REQUIRE(sample->reserved[0] == 0 && sample->reserved[1] == 0);
			REQUIRE(area->traces[n].addresses[1] == caller);
			REQUIRE(stack[(sample->bp - (sample->sp & ~7ULL)) / sizeof(*stack) + 1] == caller);
			found++;
		}
	}
	printf("%d correct traces\n", found);
}
