/*
 * LD_PRELOAD shim that simulates other versions of the kernel module. MODULE=released rejects configurations
 * that release 0.1.0 does not support. Any other value disables the in-kernel unwinder, and MODULE=clocks-only
 * also rejects every event but the CPU clock.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "sysprof.h"

static int fail_with(int error)
{
    errno = error;
    return -1;
}

int ioctl(int fd, unsigned long number, void *argument)
{
    SysprofExtendedConfig *config = argument;

    if (number == SYSPROF_IOCTL_ADD_TABLE)
        abort();
    if (number == SYSPROF_IOCTL_CONFIGURE && strcmp(getenv("MODULE"), "released") == 0) {
        if (config->base.size > sizeof(config->base) && (config->payload_bytes || config->table_bytes))
            return fail_with(E2BIG);
        if (config->base.flags >= SYSPROF_CONFIG_CPU_CLOCKS)
            return fail_with(EINVAL);
    } else if (number == SYSPROF_IOCTL_CONFIGURE) {
        if (strcmp(getenv("MODULE"), "clocks-only") == 0 && config->base.events[0].config != 0)
            return fail_with(EINVAL);
        config->base.flags &= ~(SYSPROF_CONFIG_UNWIND | SYSPROF_CONFIG_COMPARE);
    }
    return syscall(SYS_ioctl, fd, number, argument);
}
